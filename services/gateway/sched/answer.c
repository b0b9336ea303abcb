#include "answer.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/utf8.h"
#include "stats.h"

/* The vocabulary */

Vocabulary *vocabulary_new(const VocabularyInfo *info, Span payload, Error *error) {
    size_t count = (size_t)MAX(info->count, 0), table = (count + 1) * sizeof(uint32_t) + count;
    if (!count || payload.length < table) {
        error_format(error, "the vocabulary is truncated");
        return NULL;
    }
    Vocabulary *vocabulary = xcalloc(1, sizeof *vocabulary + payload.length);
    const uint32_t *offsets = memcpy(vocabulary->offsets, payload.data, payload.length);
    bool sound = offsets[count] <= payload.length - table;
    for (size_t i = 0; i < count; i++)
        sound &= offsets[i] <= offsets[i + 1];
    if (!sound) {
        free(vocabulary);
        error_format(error, "the vocabulary's offsets lie outside it");
        return NULL;
    }
    vocabulary->info = *info;
    vocabulary->table_bytes = payload.length;
    vocabulary->kinds = (const uint8_t *)(offsets + count + 1);
    vocabulary->bytes = (const char *)offsets + table;
    vocabulary->tags = tag_tokens_find(call_markup_of(info->call_format), offsets, (int)count);
    return vocabulary;
}

bool vocabulary_is_stop(const Vocabulary *vocabulary, int32_t id) {
    for (int i = 0; i < vocabulary->info.stop_tokens_count; i++)
        if (id == vocabulary->info.stop_tokens[i])
            return true;
    return false;
}

/* Empty if the token is unknown. */
static Span vocabulary_spelling(const Vocabulary *vocabulary, int32_t id) {
    if (id < 0 || id >= vocabulary->info.count)
        return (Span){"", 0};
    const uint32_t *offsets = vocabulary->offsets + id;
    return (Span){vocabulary->bytes + offsets[0], offsets[1] - offsets[0]};
}

/* What a token adds to a reply: nothing if it is special, a stop token or unknown. */
static Span vocabulary_text(const Vocabulary *vocabulary, int32_t id) {
    Span text = vocabulary_spelling(vocabulary, id);
    if (text.length &&
        (vocabulary->kinds[id] & TOKEN_IS_SPECIAL || vocabulary_is_stop(vocabulary, id)))
        text.length = 0;
    return text;
}

/* Answers */

/* An item of a Generated's payload. */
typedef struct {
    int32_t id;
    float logprob;
} Scored;

Answer *answer_new(Request *request, const Vocabulary *vocabulary, EventHandler *handler,
                   void *listener) {
    Answer *answer = xmalloc(sizeof *answer);
    *answer = (Answer){
        .request = *request, .handler = handler, .listener = listener, .vocabulary = vocabulary};
    answer->unfinished = answer->request.choices = MAX(request->choices, 1);
    *request = (Request){0};
    return answer;
}

static void end_trace(Answer *answer, Outcome outcome) {
    trace_end(answer->request.trace, outcome, clock_ms());
    answer->request.trace = NULL;
}

void answer_free(Answer *answer) {
    end_trace(answer, OUTCOME_CANCELLED); /* unless it has ended otherwise */
    for (int i = 0; i < answer->request.choices; i++) {
        reply_free(answer->replies[i]);
        buffer_free(&answer->held_scores[i]);
        buffer_free(&answer->prompts[i].scores);
    }
    buffer_free(&answer->constraint);
    if (answer->request.give_back)
        answer->request.give_back(answer->request.owner, &answer->request);
    else
        request_free(&answer->request);
    free(answer);
}

static void emit(Answer *answer, Event event) {
    if (answer->handler)
        answer->handler(answer->listener, &event);
    if (event_is_last(&event))
        answer->handler = NULL, answer->listener = NULL;
}

/* Beginning */

Span answer_prompt_text(const Answer *answer, int index) {
    const Request *request = &answer->request;
    const IdList *ends = &request->prompt_ends;
    size_t start = index ? (size_t)ends->ids[index - 1] : 0;
    size_t end = ends->count ? (size_t)ends->ids[index] : request->prompt.length;
    return (Span){buffer_text(&request->prompt) + start, end - start};
}

/* An empty block is how a template turns thinking off. In Harmony, a reply may think if it begins
 * with a header, and so does not continue a message. */
static bool leaves_room_to_think(const Vocabulary *vocabulary, const IdList *prompt) {
    enum { TAIL_TOKENS = 12 };
    AUTO(buffer_free) Buffer tail = {0};
    for (size_t i = prompt->count - MIN(prompt->count, TAIL_TOKENS); i < prompt->count; i++)
        text_add(&tail, vocabulary_spelling(vocabulary, prompt->ids[i]));
    while (tail.length && is_blank(tail.data[tail.length - 1]))
        buffer_truncate(&tail, tail.length - 1);
    const CallMarkup *markup = call_markup_of(vocabulary->info.call_format);
    return markup->tags[TAG_MESSAGE] ? span_ends_with(span_of(&tail), markup->after_reasoning)
                                     : !span_ends_with(span_of(&tail), markup->tags[TAG_END_THINK]);
}

/* Every reply that may think gets one, so that its turn can't end in its reasoning. */
static void complete_constraint(Answer *answer, const ReplyRules *rules, bool may_think) {
    Request *request = &answer->request;
    if (!may_think && !rules->in_reasoning && !rules->calls_enforced && !rules->content_enforced &&
        !rules->content_exact)
        return;
    if (!request->constraint)
        request->constraint = json_object_new_object();
    json_object *constraint = request->constraint;
    json_object_object_add(constraint, "may_think", json_object_new_boolean(may_think));
    json_object_object_add(constraint, "in_reasoning",
                           json_object_new_boolean(rules->in_reasoning));
    /* The tokenizer, and with it the template, may have changed since the request was read. */
    json_put_text(constraint, "call_format", rules->markup->name);
    if (json_count(rules->tools) && !rules->calls_enforced)
        json_object_object_add(constraint, "free_calls", json_object_new_boolean(true));
    text_add(&answer->constraint, compact_json(constraint));
}

void answer_begin(Answer *answer, const IdList *prompt, bool in_reasoning) {
    const Request *request = &answer->request;
    const VocabularyInfo *info = &answer->vocabulary->info;
    bool chat = request->kind == PROMPT_CHAT;
    ReplyRules rules = {.may_think = chat && info->has_reasoning,
                        .in_reasoning = chat && in_reasoning,
                        .tag_tokens = answer->vocabulary->tags.present,
                        .markup = call_markup_of(chat ? info->call_format : CALL_FORMAT_NONE),
                        .tools = request->tools,
                        .one_call = request->one_call,
                        .calls_enforced = json_member(request->constraint, "tools"),
                        .content_enforced = json_member(request->constraint, "schema"),
                        .content_exact = json_member(request->constraint, "regex"),
                        .stops = &request->stops};
    bool may_think =
        rules.may_think && !rules.in_reasoning && leaves_room_to_think(answer->vocabulary, prompt);
    rules.may_think &= may_think || !rules.content_exact; /* else a tag is part of the text */
    rules.calls_alone =
        rules.content_enforced || json_says(request->constraint, "calls", "required");
    for (int i = 0; i < request->choices; i++)
        answer->replies[i] = reply_new(&rules);
    complete_constraint(answer, &rules, may_think);
    answer->usage.prompt_tokens = (int)prompt->count;
    trace_note_prompt(request->trace, &answer->usage, request->choices, clock_ms());
    answer_note_progress(answer, 0);
}

void answer_place_images(Answer *answer, PromptImages images, const Encoded *encoded) {
    REQUIRE(images.count <= answer->request.images.count);
    answer->request.images.dropped = answer->request.images.count - images.count;
    answer->request.images.count = images.count;
    for (int i = 0; i < images.count; i++)
        answer->request.images.items[i] = images.items[i];
    answer->usage.image_tokens = encoded->image_tokens;
}

void answer_note_progress(Answer *answer, int computed) {
    const RequestImages *images = &answer->request.images;
    if (answer->is_accepted || (images->count && computed < images->items[images->count - 1].end))
        return;
    answer->is_accepted = true;
    emit(answer, (Event){.kind = EVENT_ACCEPTED, .usage = &answer->usage});
}

Fault answer_image_fault(const Answer *answer, int number, const char *cause) {
    REQUIRE(number >= 0 && number < answer->request.images.count + answer->request.images.dropped);
    const char *place = answer->request.images.files[number].place;
    Fault fault = fault_of(FAULT_INVALID, "'%s' " IMAGE_UNREADABLE "%s.", place, cause);
    snprintf(fault.field, sizeof fault.field, "%s", place);
    return fault;
}

void answer_begin_pooling(Answer *answer) {
    answer->usage.prompt_tokens = (int)answer->request.inputs.ids.count;
    trace_note_prompt(answer->request.trace, &answer->usage, 1, clock_ms());
}

void answer_note_lease(Answer *answer, int choice, const Lease *lease) {
    AnswerPrompt *prompt = answer_prompt_of(answer, choice);
    answer_note_progress(answer, lease->cached);
    if (prompt->is_leased)
        return;
    prompt->is_leased = true;
    answer->usage.cached_tokens += lease->cached;
    if (answer->leased_at > 0) {
        if (answer->request.trace)
            answer->request.trace->stats->cached_tokens += lease->cached;
        return;
    }
    answer->leased_at = clock_ms();
    trace_note_lease(answer->request.trace, &answer->usage, answer->leased_at);
}

void answer_note_prefill(Answer *answer) {
    if (answer->prefilled_at > 0)
        return;
    answer->prefilled_at = clock_ms();
    answer->usage.prompt_ms = answer->prefilled_at - answer->leased_at;
    trace_note_prefill(answer->request.trace, &answer->usage, answer->prefilled_at);
}

/* Tokens */

static size_t logprobs_per_token(const Request *request) {
    return request->logprobs ? 1 + (size_t)request->top_logprobs : 0;
}

bool answer_can_take(const Answer *answer, const Generated *generated, Span logprobs) {
    return logprobs.length ==
           generated->tokens_count * logprobs_per_token(&answer->request) * sizeof(Scored);
}

static void count_round(Answer *answer, const Generated *generated) {
    Usage *usage = &answer->usage;
    double now = clock_ms();
    if (!usage->reply_tokens) {
        answer->first_token_at = now;
        usage->prompt_ms += generated->verify_ms; /* the first token's logits */
    }
    usage->reply_ms = now - answer->first_token_at;
    usage->rounds += generated->rounds;
    usage->drafted += generated->drafted;
    usage->accepted += generated->accepted;
    usage->draft_device_ms += generated->draft_ms;
    usage->verify_device_ms += generated->verify_ms;
}

/* Empties the pieces and the scores, which are items of a Generated's payload. Those give
 * `logprobs` its first three members. */
static void emit_pieces(Answer *answer, int choice, Pieces *pieces, Buffer *scores,
                        Logprobs logprobs) {
    size_t count = scores->length / sizeof(Scored);
    TokenLogprob *entries = count ? xcalloc(count, sizeof *entries) : NULL;
    for (size_t i = 0; i < count; i++) {
        Scored score = ((const Scored *)scores->data)[i];
        entries[i] =
            (TokenLogprob){vocabulary_spelling(answer->vocabulary, score.id), score.logprob};
    }
    logprobs.entries = entries;
    logprobs.top = answer->request.top_logprobs;
    logprobs.tokens = (int)count / (1 + logprobs.top);
    if (pieces->count || count)
        emit(answer,
             (Event){
                 .kind = EVENT_PIECES, .choice = choice, .pieces = pieces, .logprobs = logprobs});
    free(entries);
    buffer_free(scores);
    pieces_free(pieces);
}

int answer_scored_rows(Answer *answer, int choice) {
    bool scores = answer->request.echo && answer->request.logprobs;
    return scores ? answer_prompt_of(answer, choice)->length - 1 : 0;
}

int answer_unscored_rows(Answer *answer, int choice) {
    size_t row_bytes = logprobs_per_token(&answer->request) * sizeof(Scored);
    size_t scored = row_bytes ? answer_prompt_of(answer, choice)->scores.length / row_bytes : 0;
    return answer_scored_rows(answer, choice) - (int)scored;
}

/* Another choice, or a worker that has died since, may have given the first of them already. */
bool answer_take_scores(Answer *answer, int choice, int computed, Span scores) {
    Buffer *known = &answer_prompt_of(answer, choice)->scores;
    size_t end = (size_t)MIN(computed, answer_scored_rows(answer, choice)) *
                 logprobs_per_token(&answer->request) * sizeof(Scored);
    if (!scores.length || end <= known->length)
        return true;
    size_t news = end - known->length;
    if (news <= scores.length)
        buffer_add(known, scores.data + scores.length - news, news);
    return news <= scores.length;
}

void answer_echo(Answer *answer, int choice, const int32_t *prompt) {
    const Request *request = &answer->request;
    const AnswerPrompt *known = answer_prompt_of(answer, choice);
    if (!request->echo)
        return;
    AUTO(buffer_free) Buffer spelled = {0};
    for (int i = 0; i < known->length; i++)
        text_add(&spelled, vocabulary_spelling(answer->vocabulary, prompt[i]));
    Span text = span_of(&spelled);
    if (request->kind == PROMPT_TEXT)
        text = answer_prompt_text(answer, (int)(known - answer->prompts));
    else if (answer->vocabulary->info.drops_first_space && span_starts_with(text, " "))
        text = (Span){text.data + 1, text.length - 1};
    Pieces pieces = {0};
    utf8_add_repaired(pieces_open(&pieces, PIECE_CONTENT), text.data, text.length, true);

    Buffer scores = {0};
    for (size_t i = 0; i < logprobs_per_token(request); i++)
        buffer_add(&scores, &(Scored){.id = prompt[0]}, sizeof(Scored));
    text_add(&scores, span_of(&known->scores));
    size_t added = spelled.length - MIN(text.length, spelled.length);
    bool ends_with_text =
        spans_equal((Span){buffer_text(&spelled) + added, spelled.length - added}, text);
    emit_pieces(answer, choice, &pieces, &scores,
                (Logprobs){.of_prompt = true, .added_bytes = ends_with_text ? added : 0});
}

static bool is_own_stop(const Request *request, int32_t token) {
    for (size_t i = 0; i < request->stop_tokens.count; i++)
        if (token == request->stop_tokens.ids[i])
            return true;
    return false;
}

/* A completion has no markup. */
static bool feed_token(const Answer *answer, ReplyParser *reply, int32_t token, Pieces *out) {
    const Vocabulary *vocabulary = answer->vocabulary;
    ControlTag tag = tag_of_token(&vocabulary->tags, token);
    return tag < TAG_COUNT && answer->request.kind == PROMPT_CHAT &&
                   !vocabulary_is_stop(vocabulary, token)
               ? reply_feed_tag(reply, tag, out)
               : reply_feed(reply, vocabulary_text(vocabulary, token), out);
}

bool answer_take(Answer *answer, int choice, const Generated *generated, Span logprobs) {
    count_round(answer, generated);
    size_t width = logprobs_per_token(&answer->request) * sizeof(Scored);
    ReplyParser *reply = answer->replies[choice];
    Buffer scores = {0}, *held = &answer->held_scores[choice];
    Pieces pieces = {0};
    bool goes_on = true;
    for (size_t i = 0; i < generated->tokens_count && goes_on; i++) {
        int32_t token = generated->tokens[i];
        answer->usage.reply_tokens++;
        answer->usage.reasoning_tokens += reply_is_reasoning(reply);
        bool may_stop = answer->taken[choice]++ >= answer->request.min_tokens;
        reply_heed_stops(reply, may_stop);
        answer->is_stopped[choice] = may_stop && is_own_stop(&answer->request, token);
        goes_on = !answer->is_stopped[choice] && feed_token(answer, reply, token, &pieces);
        if (!width || answer->is_stopped[choice] ||
            (!answer->request.ignore_eos && vocabulary_is_stop(answer->vocabulary, token)))
            continue;
        buffer_add(held, logprobs.data + i * width, width);
        if (reply_part(reply) == PART_ANSWER)
            text_add(&scores, span_of(held));
        if (reply_part(reply) != PART_UNKNOWN)
            buffer_truncate(held, 0);
    }
    trace_note_tokens(answer->request.trace, &answer->usage, clock_ms());
    emit_pieces(answer, choice, &pieces, &scores, (Logprobs){0});
    return goes_on;
}

/* Ending */

static void log_usage(const Answer *answer, const char *outcome) {
    const Usage *usage = &answer->usage;
    int after_first = MAX(usage->reply_tokens - answer->request.choices, 0);
    log_request(LOG_INFO, &answer->request.id,
                "%s: prompt %d tokens (%d cached) in %.0f ms, reply %d tokens in %.0f ms "
                "(%.1f tok/s, %.2f a round)",
                outcome, usage->prompt_tokens, usage->cached_tokens, usage->prompt_ms,
                usage->reply_tokens, usage->reply_ms,
                usage->reply_ms > 0 ? 1e3 * after_first / usage->reply_ms : 0,
                usage->rounds ? (double)after_first / usage->rounds : 0);
}

void answer_finish(Answer *answer, int choice, bool cut) {
    static const char *const outcomes[] = {"stop", "tool calls", "length"};
    /* Until the prompt is encoded, the first choice stands for all. */
    bool last = --answer->unfinished == 0 || !answer->replies[0];
    if (!answer->handler) {
        if (last && !answer->failed)
            log_usage(answer, "cancelled");
        return;
    }
    REQUIRE(answer->replies[0]);
    ReplyParser *reply = answer->replies[choice];
    Pieces pieces = {0};
    cut &= !answer->is_stopped[choice];
    bool by_rule = !reply_finish(reply, cut, &pieces);
    emit_pieces(answer, choice, &pieces, &answer->held_scores[choice], (Logprobs){0});
    Finish reason = cut && !by_rule          ? FINISH_LENGTH
                    : reply_has_calls(reply) ? FINISH_CALLS
                                             : FINISH_STOP;
    if (last) {
        log_usage(answer, outcomes[reason]);
        end_trace(answer, (Outcome)reason);
    }
    emit(answer, (Event){.kind = EVENT_FINISHED,
                         .choice = choice,
                         .finish = reason,
                         .stop = reply_stop_string(reply),
                         .usage = last ? &answer->usage : NULL});
}

void answer_give_ids(Answer *answer, const IdList *ids) {
    emit(answer, (Event){.kind = EVENT_ENCODED, .ids = ids});
}

void answer_finish_pooling(Answer *answer) {
    Usage *usage = &answer->usage;
    usage->prompt_ms = answer->leased_at > 0 ? clock_ms() - answer->leased_at : 0;
    log_request(LOG_INFO, &answer->request.id, "pooled: %d inputs of %d tokens in %.0f ms",
                answer->request.inputs.count, usage->prompt_tokens, usage->prompt_ms);
    if (answer->request.trace)
        answer->request.trace->usage = *usage;
    end_trace(answer, OUTCOME_STOP);
    emit(answer, (Event){.kind = EVENT_POOLED, .usage = usage});
}

void answer_fail(Answer *answer, Fault fault) {
    /* The text of a client's mistake may quote its prompt. */
    if (!answer->failed && (fault.kind == FAULT_INTERNAL || fault.kind == FAULT_UNAVAILABLE))
        log_request(LOG_WARNING, &answer->request.id, "a request failed: %s", fault.error.text);
    answer->failed = true;
    end_trace(answer, answer->handler ? OUTCOME_ERROR : OUTCOME_CANCELLED);
    emit(answer, (Event){.kind = EVENT_FAILED, .fault = &fault});
}
