#include "pool_queue.h"

#include <inttypes.h>
#include <sys/queue.h>

#include "blame.h"

typedef struct {
    size_t start; /* of its ids */
    bool is_sent; /* it is in a pass, or done */
} InputState;

typedef struct PoolRequest {
    TAILQ_ENTRY(PoolRequest) link;
    Answer *answer;
    PoolInputs *inputs; /* the answer's */
    InputState *states;

    int encoded;                /* inputs so far */
    size_t text_start;          /* of the next to be */
    uint64_t tokenizer, number; /* of the piece that is out; `tokenizer` is 0 for none */
    int piece_inputs;

    int next;             /* all inputs before it are sent */
    int unfinished;       /* inputs */
    size_t unsent_tokens; /* 0 until all are encoded */

    int faults;      /* of services that were working on it alone */
    bool is_suspect; /* it was in a pass that failed, so it shares none */
} PoolRequest;

typedef struct {
    PoolRequest *request; /* NULL once that has ended */
    int index;
} PassInput;

typedef struct PoolPass {
    LIST_ENTRY(PoolPass) link;
    uint64_t worker, number;
    PassInput *inputs;
    int count, tokens;
    int requests; /* that it was made from; the inputs of each are neighbours */
    char ids[pb_membersize(Envelope, request_ids)]; /* theirs */
} PoolPass;

struct PoolQueue {
    Peers *peers;
    uint32_t *last_number;
    TAILQ_HEAD(, PoolRequest) requests; /* oldest first */
    LIST_HEAD(, PoolPass) passes;
    bool jumped; /* the last pass was not led by the request of lowest rank */
};

static uint64_t next_number(const PoolQueue *queue) {
    return (uint64_t)queue->peers->gateway << 32 | ++*queue->last_number;
}

static bool is_encoded(const PoolRequest *request) {
    return request->encoded == request->inputs->count;
}

/* Ending */

/* A piece takes memory on its way to the tokenizer, so its request counts until it is back. */
static void remove_ended(PoolQueue *queue) {
    for (PoolRequest *request = TAILQ_FIRST(&queue->requests), *next; request; request = next) {
        next = TAILQ_NEXT(request, link);
        if (request->answer->handler || request->tokenizer)
            continue;
        PoolPass *pass;
        LIST_FOREACH(pass, &queue->passes, link)
            for (PassInput *input = pass->inputs; input < pass->inputs + pass->count; input++)
                input->request = input->request == request ? NULL : input->request;
        TAILQ_REMOVE(&queue->requests, request, link);
        answer_free(request->answer);
        free(request->states);
        free(request);
    }
}

static void free_pass(PoolPass *pass) {
    LIST_REMOVE(pass, link);
    free(pass->inputs);
    free(pass);
}

/* Tokenizing */

static bool check_input(const PoolInputs *inputs, int index, Fault *fault) {
    const InputHeader *header = &inputs->headers[index];
    int most = inputs->settings.max_tokens;
    if (header->length > 0 && header->length <= most)
        return true;
    char field[sizeof fault->field];
    snprintf(field, sizeof field, inputs->is_single ? "%s" : "%s[%d]",
             inputs->settings.has_query ? "documents" : "input", index);
    if (header->full_length <= most)
        *fault = fault_of(FAULT_INVALID, "'%s' has no tokens.", field);
    else if (inputs->settings.truncation != TRUNCATE_NONE)
        *fault = fault_of(FAULT_INVALID,
                          "'%s' can't be cut to %d tokens, as that leaves none for its text.",
                          field, most);
    else
        *fault = fault_of(FAULT_CONTEXT,
                          "This model's maximum context length is %d tokens. However, '%s'%s has "
                          "at least %d. Shorten it, or set 'truncate_prompt_tokens' to -1.",
                          most, field, inputs->settings.has_query ? " with the query" : "",
                          header->full_length);
    memcpy(fault->field, field, sizeof field);
    return false;
}

/* So many more inputs have their headers and ids. */
static void take_encoded(PoolRequest *request, int count) {
    const PoolInputs *inputs = request->inputs;
    Fault fault;
    for (int i = request->encoded; i < request->encoded + count; i++) {
        if (!check_input(inputs, i, &fault)) {
            answer_fail(request->answer, fault);
            return;
        }
        request->states[i + 1].start = request->states[i].start + (size_t)inputs->headers[i].length;
    }
    request->encoded += count;
    if (!is_encoded(request))
        return;
    request->unsent_tokens = inputs->ids.count;
    answer_begin_pooling(request->answer);
    if (!inputs->count)
        answer_finish_pooling(request->answer);
}

static bool send_piece(const PoolQueue *queue, PoolRequest *request, uint64_t tokenizer) {
    const PoolInputs *inputs = request->inputs;
    const uint32_t *lengths = inputs->lengths + request->encoded;
    int count = 1, most = MIN(PIECE_INPUTS, inputs->count - request->encoded);
    size_t bytes = lengths[0];
    for (; count < most && bytes + lengths[count] <= PIECE_BYTES; count++)
        bytes += lengths[count];

    AUTO(buffer_free) Buffer payload = {0};
    uint32_t first_lengths[] = {(uint32_t)inputs->instruction.length,
                                (uint32_t)inputs->query.length};
    buffer_add(&payload, first_lengths, inputs->settings.has_query ? sizeof first_lengths : 0);
    buffer_add(&payload, lengths, (size_t)count * sizeof *lengths);
    text_add(&payload, span_of(&inputs->instruction));
    text_add(&payload, span_of(&inputs->query));
    buffer_add(&payload, buffer_text(&inputs->texts) + request->text_start, bytes);

    Envelope envelope = {.request = request->number = next_number(queue),
                         .which_body = Envelope_encode_batch_tag,
                         .encode_batch = inputs->settings};
    snprintf(envelope.request_ids, sizeof envelope.request_ids, "%s",
             request->answer->request.id.text);
    envelope.encode_batch.count = request->piece_inputs = count;
    if (peers_send(queue->peers, tokenizer, &envelope, span_of(&payload)))
        request->tokenizer = tokenizer;
    return request->tokenizer;
}

static void dispatch_pieces(const PoolQueue *queue) {
    const Member *tokenizer = peers_first(queue->peers, ROLE_TOKENIZER);
    while (tokenizer && pool_queue_load(queue, tokenizer->peer) < TOKENIZER_PIECES) {
        PoolRequest *best = NULL, *request;
        TAILQ_FOREACH(request, &queue->requests, link)
            if (!is_encoded(request) && !request->tokenizer &&
                (!best || request->answer->rank < best->answer->rank))
                best = request;
        if (!best || !send_piece(queue, best, tokenizer->peer))
            return;
    }
}

static void on_piece(PoolRequest *request, const Message *message) {
    PoolInputs *inputs = request->inputs;
    const Envelope *envelope = message->envelope;
    PackedInputs piece;
    request->tokenizer = 0;
    if (!request->answer->handler)
        return;
    if (envelope->which_body == Envelope_failure_tag) {
        answer_fail(request->answer, fault_of_failure(&envelope->failure, ROLE_TOKENIZER));
    } else if (!inputs_unpack(message->payload, message->payload_bytes, request->piece_inputs,
                              &piece)) {
        answer_fail(request->answer,
                    fault_of(FAULT_INTERNAL, "The tokenizer service sent malformed inputs."));
    } else {
        memcpy(inputs->headers + request->encoded, piece.headers,
               (size_t)piece.count * sizeof *piece.headers);
        ids_add(&inputs->ids, piece.ids, piece.tokens);
        for (int i = 0; i < piece.count; i++)
            request->text_start += inputs->lengths[request->encoded + i];
        take_encoded(request, piece.count);
    }
}

/* Making up a pass */

/* Of the most urgent requests, the one of lowest rank and the one with least left lead in turn. So
 * a query doesn't wait for a corpus, and no corpus starves. NULL if none waits. */
static PoolRequest *choose_leader(PoolQueue *queue) {
    PoolRequest *first = NULL, *request;
    TAILQ_FOREACH(request, &queue->requests, link)
        if (request->unsent_tokens && (!first || request->answer->rank < first->answer->rank))
            first = request;
    PoolRequest *least = first;
    TAILQ_FOREACH(request, &queue->requests, link)
        if (request->unsent_tokens && request->unsent_tokens < least->unsent_tokens &&
            rank_priority(request->answer->rank) == rank_priority(first->answer->rank))
            least = request;
    queue->jumped = !queue->jumped && least != first;
    return queue->jumped ? least : first;
}

/* Adds the request's next inputs while they fit. */
static void fill_pass(PoolPass *pass, PoolRequest *request, int rows) {
    int before = pass->count;
    size_t used = strlen(pass->ids);
    const char *id = request->answer->request.id.text;
    if (used + 1 + strlen(id) >= sizeof pass->ids)
        return;
    for (; request->next < request->inputs->count; request->next++) {
        int length = request->inputs->headers[request->next].length;
        if (request->states[request->next].is_sent)
            continue;
        if (pass->count && pass->tokens + length > rows)
            break;
        request->states[request->next].is_sent = true;
        request->unsent_tokens -= (size_t)length;
        pass->inputs = array_grow(pass->inputs, (size_t)pass->count, sizeof *pass->inputs);
        pass->inputs[pass->count++] = (PassInput){request, request->next};
        pass->tokens += length;
    }
    if (pass->count == before)
        return;
    pass->requests++;
    snprintf(pass->ids + used, sizeof pass->ids - used, "%s%s", used ? " " : "", id);
}

/* Rows that the leader leaves go to the others of its priority: first to those that end in them.
 * Less urgent inputs would only delay it. */
static void share_pass(const PoolQueue *queue, PoolPass *pass, const PoolRequest *leader,
                       int rows) {
    PoolRequest *request;
    for (int takes_parts = 0; takes_parts <= 1; takes_parts++)
        TAILQ_FOREACH(request, &queue->requests, link)
            if (request->unsent_tokens && !request->is_suspect &&
                rank_priority(request->answer->rank) == rank_priority(leader->answer->rank) &&
                (takes_parts || (int64_t)request->unsent_tokens <= rows - pass->tokens))
                fill_pass(pass, request, rows);
}

/* Its inputs wait again. */
static void take_back(PoolPass *pass) {
    for (const PassInput *input = pass->inputs; input < pass->inputs + pass->count; input++) {
        PoolRequest *request = input->request;
        if (!request)
            continue;
        request->states[input->index].is_sent = false;
        request->unsent_tokens += (size_t)request->inputs->headers[input->index].length;
        request->next = MIN(request->next, input->index);
    }
    free_pass(pass);
}

static bool send_pass(const PoolQueue *queue, const PoolPass *pass) {
    AUTO(buffer_free) Buffer payload = {0};
    const PassInput *end = pass->inputs + pass->count;
    for (const PassInput *input = pass->inputs; input < end; input++)
        buffer_add(&payload, &input->request->inputs->headers[input->index], sizeof(InputHeader));
    for (const PassInput *input = pass->inputs; input < end; input++) {
        const InputState *state = &input->request->states[input->index];
        buffer_add(&payload, input->request->inputs->ids.ids + state->start,
                   (state[1].start - state->start) * sizeof(int32_t));
        answer_note_lease(input->request->answer, 0, &(Lease){0});
    }
    Envelope envelope = {.request = pass->number,
                         .which_body = Envelope_pool_job_tag,
                         .pool_job.count = pass->count};
    snprintf(envelope.request_ids, sizeof envelope.request_ids, "%s", pass->ids);
    return peers_send(queue->peers, pass->worker, &envelope, span_of(&payload));
}

static void dispatch_passes(PoolQueue *queue) {
    const Peers *peers = queue->peers;
    for (int load = 0; load < WORKER_PASSES; load++) {
        for (const Member *worker = peers->members; worker < peers->members + peers->count;
             worker++) {
            if (!member_gets_work(peers, worker, ROLE_PREFILL) ||
                pool_queue_load(queue, worker->peer) > load)
                continue;
            PoolRequest *leader = choose_leader(queue);
            if (!leader)
                return;
            PoolPass *pass = xcalloc(1, sizeof *pass);
            *pass = (PoolPass){.worker = worker->peer, .number = next_number(queue)};
            LIST_INSERT_HEAD(&queue->passes, pass, link);
            fill_pass(pass, leader, peers->model.pool_rows);
            if (!leader->is_suspect)
                share_pass(queue, pass, leader, peers->model.pool_rows);
            if (!send_pass(queue, pass))
                take_back(pass);
        }
    }
}

/* The end of a pass */

/* A failure among several requests proves nothing of any, so each tries again alone. */
static void fail_pass(PoolPass *pass, const Fault *fault) {
    for (const PassInput *input = pass->inputs; input < pass->inputs + pass->count; input++) {
        if (!input->request || !input->request->answer->handler)
            continue;
        input->request->is_suspect = true;
        if (pass->requests == 1 && fault)
            answer_fail(input->request->answer, *fault);
    }
    take_back(pass);
}

static void on_pass(const PoolQueue *queue, PoolPass *pass, const Message *message) {
    const Envelope *envelope = message->envelope;
    size_t width = (size_t)queue->peers->model.width;
    if (envelope->which_body == Envelope_failure_tag ||
        message->payload_bytes != (size_t)pass->count * width * sizeof(float)) {
        Fault fault = envelope->which_body == Envelope_failure_tag
                          ? fault_of_failure(&envelope->failure, ROLE_PREFILL)
                          : fault_of(FAULT_INTERNAL, "The prefill service sent malformed results.");
        fail_pass(pass, &fault);
        return;
    }
    const float *values = message->payload;
    for (const PassInput *input = pass->inputs; input < pass->inputs + pass->count;
         input++, values += width) {
        PoolRequest *request = input->request;
        if (!request)
            continue;
        double share = request->inputs->headers[input->index].length / (double)pass->tokens;
        request->answer->usage.prompt_device_ms += share * envelope->pooled.device_ms;
        memcpy(request->inputs->values + (size_t)input->index * width, values,
               width * sizeof *values);
        if (--request->unfinished == 0 && request->answer->handler)
            answer_finish_pooling(request->answer);
    }
    free_pass(pass);
}

/* Recovery */

/* With nowhere to go, work loses nothing by waiting at a silent service. */
static bool is_lost(const Peers *peers, Role role, uint64_t peer) {
    const Member *member = peers_find(peers, peer), *other = peers_first(peers, role);
    return !member || (member->is_silent && other && !other->is_silent);
}

static void log_loss(const PoolRequest *request, Role role, uint64_t number) {
    log_request(LOG_INFO, &request->answer->request.id,
                "request %016" PRIx64 " has lost its %s service, and goes on", number,
                role_name(role));
}

static void review_pass(const PoolQueue *queue, PoolPass *pass) {
    if (!is_lost(queue->peers, ROLE_PREFILL, pass->worker))
        return;
    queue->peers->resumes++;
    for (const PassInput *input = pass->inputs; input < pass->inputs + pass->count; input++)
        if (input->request && (input == pass->inputs || input->request != input[-1].request))
            log_loss(input->request, ROLE_PREFILL, pass->number);
    if (!blame_suspects(queue->peers, ROLE_PREFILL, pass->worker, pass->number)) {
        take_back(pass);
        return;
    }
    PoolRequest *alone = pass->requests == 1 ? pass->inputs[0].request : NULL;
    Fault fault = fault_of_crashes(ROLE_PREFILL, pass->number);
    fail_pass(pass, alone && ++alone->faults == MAX_FAULTS ? &fault : NULL);
}

static void review_request(const PoolQueue *queue, PoolRequest *request) {
    const Peers *peers = queue->peers;
    Answer *answer = request->answer;
    if (request->tokenizer && is_lost(peers, ROLE_TOKENIZER, request->tokenizer)) {
        queue->peers->resumes++;
        log_loss(request, ROLE_TOKENIZER, request->number);
        if (blame_suspects(peers, ROLE_TOKENIZER, request->tokenizer, request->number) &&
            ++request->faults == MAX_FAULTS)
            answer_fail(answer, fault_of_crashes(ROLE_TOKENIZER, request->number));
        request->tokenizer = 0;
    }
    Role awaited = is_encoded(request) ? ROLE_PREFILL : ROLE_TOKENIZER;
    if (answer->handler && peers_has_given_up(peers, awaited))
        answer_fail(answer, fault_of_absence(awaited));
}

/* A cache may load other files than the last did, as after an idle unload. */
static void fail_outdated(const PoolQueue *queue) {
    const ModelInfo *model = &queue->peers->model;
    const PoolRequest *request;
    TAILQ_FOREACH(request, &queue->requests, link) {
        const PoolInputs *inputs = request->inputs;
        if (request->answer->handler &&
            (inputs->width != model->width ||
             model->task != (inputs->settings.has_query ? TASK_RERANK : TASK_EMBED)))
            answer_fail(request->answer,
                        fault_of(FAULT_UNAVAILABLE, "The model's files have been replaced since "
                                                    "this request arrived. Send it again."));
    }
}

void pool_queue_review(PoolQueue *queue) {
    for (PoolPass *pass = LIST_FIRST(&queue->passes), *next; pass; pass = next) {
        next = LIST_NEXT(pass, link);
        review_pass(queue, pass);
    }
    PoolRequest *request;
    TAILQ_FOREACH(request, &queue->requests, link)
        review_request(queue, request);
}

/* From the scheduler */

PoolQueue *pool_queue_new(Peers *peers, uint32_t *last_number) {
    PoolQueue *queue = xcalloc(1, sizeof *queue);
    queue->peers = peers;
    queue->last_number = last_number;
    TAILQ_INIT(&queue->requests);
    return queue;
}

void pool_queue_free(PoolQueue *queue) {
    REQUIRE(TAILQ_EMPTY(&queue->requests));
    for (PoolPass *pass = LIST_FIRST(&queue->passes), *next; pass; pass = next) {
        next = LIST_NEXT(pass, link);
        free_pass(pass);
    }
    free(queue);
}

void pool_queue_submit(PoolQueue *queue, Answer *answer) {
    PoolInputs *inputs = &answer->request.inputs;
    PoolRequest *request = xmalloc(sizeof *request);
    size_t count = (size_t)inputs->count;
    *request = (PoolRequest){.answer = answer,
                             .inputs = inputs,
                             .states = xcalloc(count + 1, sizeof *request->states),
                             .unfinished = inputs->count};
    answer->is_accepted = true; /* it has no stream to begin, so no event says that */
    TAILQ_INSERT_TAIL(&queue->requests, request, link);
    if (inputs->lengths)
        inputs->headers = xcalloc(count, sizeof *inputs->headers);
    else
        take_encoded(request, inputs->count);
}

void pool_queue_cancel(PoolQueue *queue, const void *listener) {
    PoolRequest *request;
    TAILQ_FOREACH(request, &queue->requests, link)
        if (request->answer->listener == listener)
            request->answer->handler = NULL, request->answer->listener = NULL;
}

bool pool_queue_receive(PoolQueue *queue, const Message *message) {
    uint64_t number = message->envelope->request;
    PoolPass *pass;
    LIST_FOREACH(pass, &queue->passes, link) {
        if (pass->number == number && pass->worker == message->peer) {
            on_pass(queue, pass, message);
            return true;
        }
    }
    PoolRequest *request;
    TAILQ_FOREACH(request, &queue->requests, link) {
        if (request->number == number && request->tokenizer == message->peer) {
            on_piece(request, message);
            return true;
        }
    }
    return false;
}

void pool_queue_dispatch(PoolQueue *queue) {
    fail_outdated(queue);
    remove_ended(queue);
    if (TAILQ_EMPTY(&queue->requests))
        return;
    dispatch_pieces(queue);
    dispatch_passes(queue);
}

void pool_queue_fail_all(PoolQueue *queue, Fault fault) {
    PoolRequest *request;
    TAILQ_FOREACH(request, &queue->requests, link) {
        answer_fail(request->answer, fault);
        request->tokenizer = 0;
    }
    remove_ended(queue);
}

int pool_queue_list(const PoolQueue *queue, Answer **answers) {
    int count = 0;
    const PoolRequest *request;
    TAILQ_FOREACH(request, &queue->requests, link)
        answers[count++] = request->answer;
    return count;
}

int pool_queue_load(const PoolQueue *queue, uint64_t peer) {
    int load = 0;
    const PoolPass *pass;
    LIST_FOREACH(pass, &queue->passes, link)
        load += pass->worker == peer;
    const PoolRequest *request;
    TAILQ_FOREACH(request, &queue->requests, link)
        load += request->tokenizer == peer;
    return load;
}

bool pool_queue_needs(const PoolQueue *queue, Role role, uint64_t before_serial) {
    const PoolRequest *request;
    TAILQ_FOREACH(request, &queue->requests, link)
        if (request->answer->serial < before_serial &&
            (role != ROLE_TOKENIZER || !is_encoded(request)))
            return true;
    return false;
}
