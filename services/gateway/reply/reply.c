#include "reply.h"

#include "base/utf8.h"
#include "call.h"

typedef enum {
    AT_START, /* of the reply, or of a message in Harmony */
    IN_REASONING,
    IN_THOUGHT_CALL, /* reasoning that is held until it shows whether its call is meant */
    IN_CONTENT,
    IN_CALL,
    AFTER_CALL,
    STOPPED,
} ReplyState;

/* Text from a call on, which is not yet known to be meant. */
typedef struct {
    size_t start;
    Markdown markdown; /* there */
} Held;

struct ReplyParser {
    ReplyRules rules;
    ReplyState state;
    Buffer unfinished; /* the start of a character */
    Buffer text;       /* all that was fed, as valid UTF-8 */
    Buffer tag_starts; /* for the scan */
    Scan scan;
    Buffer blanks; /* held, since those around reasoning and calls are only layout */
    bool has_reasoning, has_content;
    bool after_reasoning; /* nothing but newlines since </think> */
    size_t gap;           /* those newlines */
    bool after_call;      /* nothing but blanks since one */
    bool in_list;         /* which more calls may follow without a tag */
    size_t spelled_end;   /* of a <tool_call> that is only spelled, and the blanks after it; or 0 */
    int calls;            /* complete ones */
    CallParser call;
    size_t call_start; /* of the latest */
    size_t text_until; /* the end of a malformed one, which is being passed on as text */
    StopFilter stops;

    /* A call in code that may have been left open is read on trial, with nothing given out, to see
     * whether the code closes after it. If it does not, the calls are read again. */
    Markdown markdown;
    Held held;
    bool on_trial;
    size_t meant_until;
    size_t thought_end; /* of held reasoning, if only a </think> follows it; else 0 */
};

ReplyParser *reply_new(const ReplyRules *rules) {
    ReplyParser *reply = xcalloc(1, sizeof *reply);
    reply->rules = *rules;
    if (!json_count(rules->tools))
        reply->rules.tools = NULL;
    bool may_think = rules->may_think || rules->markup->thinks_anywhere;
    reply->state = rules->in_reasoning ? IN_REASONING : may_think ? AT_START : IN_CONTENT;
    reply->stops.strings = rules->stops;
    reply->scan = (Scan){
        .markup = rules->markup, .tag_tokens = rules->tag_tokens, .exact = rules->calls_enforced};
    return reply;
}

static void reset_call(ReplyParser *reply) {
    call_free(&reply->call);
    reply->call = (CallParser){.tools = reply->rules.tools};
}

void reply_free(ReplyParser *reply) {
    if (!reply)
        return;
    reset_call(reply);
    buffer_free(&reply->unfinished);
    buffer_free(&reply->text);
    buffer_free(&reply->tag_starts);
    buffer_free(&reply->blanks);
    buffer_free(&reply->stops.held);
    free(reply);
}

static Span text_between(const ReplyParser *reply, size_t start, size_t end) {
    return (Span){reply->scan.text.data + start, end - start};
}

static void add_reasoning(ReplyParser *reply, Span text, Pieces *out) {
    for (size_t i = 0; i < text.length; i++) {
        bool blank = is_blank(text.data[i]);
        if (!blank || reply->has_reasoning)
            buffer_add_byte(&reply->blanks, text.data[i]);
        if (!blank) {
            pieces_add(out, PIECE_REASONING, span_of(&reply->blanks));
            buffer_truncate(&reply->blanks, 0);
            reply->has_reasoning = true;
        }
    }
}

static void release_blanks(ReplyParser *reply, Pieces *out) {
    if (reply->has_content || !reply->calls)
        stops_pass(&reply->stops, span_of(&reply->blanks), out);
    buffer_truncate(&reply->blanks, 0);
}

static void add_content(ReplyParser *reply, Span text, Pieces *out) {
    if (reply->calls && reply->rules.calls_alone)
        return;
    for (size_t i = 0; i < text.length; i++) {
        reply->after_reasoning &=
            text.data[i] == '\n' &&
            (!reply->rules.content_exact ||
             reply->gap++ < strspn(reply->rules.markup->after_reasoning, "\n"));
        if (reply->after_reasoning)
            continue;
        if (reply->rules.tools && is_blank(text.data[i])) {
            buffer_add_byte(&reply->blanks, text.data[i]);
            continue;
        }
        release_blanks(reply, out);
        stops_pass(&reply->stops, (Span){text.data + i, 1}, out);
        reply->has_content = true;
    }
}

/* The openings of calls */

typedef struct {
    Quoting quoting;
    bool opens;      /* a call, though it may be QUOTED_IF_CLOSED */
    bool is_tag;     /* a <tool_call> is here, whatever follows it */
    bool is_spelled; /* or only its letters are */
} Opening;

/* Moves past it if it opens a call. */
static Opening scan_opening(ReplyParser *reply) {
    Scan *scan = &reply->scan;
    size_t start = scan->at;
    const char *here = scan->text.data + start;
    const char *tag = scan->markup->tags[TAG_CALL];
    bool may_open = *here == '<' || *here == '{' || (*here && *here == *scan->markup->before_list);
    if (!may_open || !reply->rules.tools || !tag || start < reply->text_until ||
        (reply->rules.content_enforced && reply->has_content))
        return (Opening){0};
    Opening found = {.quoting = markdown_quoting(&reply->markdown)};
    found.is_tag = scan_call_tag(scan);
    found.is_spelled = !found.is_tag && scan_word(scan, tag);
    scan->at = start;
    if (found.quoting == QUOTED)
        return found;
    bool leads =
        !start || here[-1] == '\n' || reply->after_reasoning || (reply->after_call && !scan->exact);
    leads &= found.quoting == NOT_QUOTED && (!start || start != reply->spelled_end);
    CallPlace place = reply->after_call && reply->in_list ? PLACE_IN_LIST
                      : leads                             ? PLACE_LEADING
                                                          : PLACE_IN_TEXT;
    reset_call(reply);
    found.opens = call_open(&reply->call, scan, place);
    return found;
}

/* Moves past a byte that opens no call. */
static CodeChange pass_byte(ReplyParser *reply, Opening opening) {
    Scan *scan = &reply->scan;
    char byte = scan->text.data[scan->at++];
    CodeChange change = markdown_step(&reply->markdown, byte);
    if (opening.quoting == QUOTED && (opening.is_tag || opening.is_spelled))
        markdown_note_example(&reply->markdown);
    else if (opening.is_spelled)
        reply->spelled_end = scan->at - 1 + strlen(scan->markup->tags[TAG_CALL]);
    else if (is_blank(byte) && reply->spelled_end + 1 == scan->at && reply->spelled_end)
        reply->spelled_end++;
    reply->after_call &= is_blank(byte);
    return change;
}

/* Each step_ function reads a byte or a tag. When that starves the scan, it changes nothing. */

static void step_at_start(ReplyParser *reply) {
    Scan *scan = &reply->scan;
    size_t start = scan->at;
    if (!reply->rules.content_exact)
        scan_blanks(scan);
    bool thinks = scan_tag(scan, TAG_THINK) || scan_back(scan, start);
    if (!scan->starved)
        reply->state = thinks ? IN_REASONING : IN_CONTENT;
}

/* Reasoning */

static void close_reasoning(ReplyParser *reply, size_t tag, Pieces *out) {
    if (reply->state == IN_THOUGHT_CALL)
        add_reasoning(reply, text_between(reply, reply->held.start, tag), out);
    buffer_truncate(&reply->blanks, 0);
    reply->markdown = (Markdown){0};
    reply->after_reasoning = !reply->has_content;
    reply->state = IN_CONTENT;
}

/* A decode worker lets the turn end after such a tag and a closer, even if they make no call. */
static bool tries_a_call(Scan *scan, Opening opening) {
    size_t start = scan->at;
    return (opening.quoting != QUOTED && scan_call_tag(scan) &&
            (scan_token(scan, "<") || scan_token(scan, "{"))) ||
           scan_back(scan, start);
}

static void step_in_reasoning(ReplyParser *reply, Pieces *out) {
    Scan *scan = &reply->scan;
    size_t start = scan->at;
    bool holding = reply->state == IN_THOUGHT_CALL;
    if (scan_tag(scan, TAG_END_THINK)) {
        if (holding && scan_end(scan))
            reply->thought_end = start;
        else if (!scan->starved)
            close_reasoning(reply, start, out);
        return;
    }
    /* Calls in reasoning are not constrained, so they can't stand for enforced ones. */
    Opening opening = scan->exact ? (Opening){0} : scan_opening(reply);
    bool calls = opening.opens || (opening.is_tag && tries_a_call(scan, opening));
    if (scan->starved)
        return;
    if (calls) {
        reply->held = holding ? reply->held : (Held){start, reply->markdown};
        reply->call_start = start;
        reply->state = IN_THOUGHT_CALL;
        return;
    }
    pass_byte(reply, opening);
    if (!holding)
        add_reasoning(reply, scan_since(scan, start), out);
}

/* Content and calls */

static void end_trial_as_quoted(ReplyParser *reply, Pieces *out) {
    Scan *scan = &reply->scan;
    reply->on_trial = false;
    reply->state = IN_CONTENT;
    add_content(reply, scan_since(scan, reply->held.start), out);
    /* Half an example has taken what follows its code for its arguments. */
    if (reply->text_until > scan->at && scan_may_reread(scan)) {
        scan->reread += reply->text_until - scan->at;
        reply->text_until = 0;
    }
}

static void end_trial_as_meant(ReplyParser *reply) {
    reply->on_trial = false;
    reply->state = IN_CONTENT;
    reply->meant_until = reply->scan.at;
    reply->text_until = 0;
    reply->scan.at = reply->held.start;
    reply->markdown = reply->held.markdown;
}

static void pass_content(ReplyParser *reply, Opening opening, Pieces *out) {
    size_t start = reply->scan.at;
    CodeChange change = pass_byte(reply, opening);
    if (!reply->on_trial)
        add_content(reply, scan_since(&reply->scan, start), out);
    else if (change == CODE_CLOSED)
        end_trial_as_quoted(reply, out);
    else if (change == CODE_LAPSED)
        end_trial_as_meant(reply);
}

static void begin_call(ReplyParser *reply, Pieces *out) {
    reply->state = IN_CALL;
    reply->call.announced = reply->call.name.length > 0;
    if (reply->on_trial)
        return;
    stops_flush(&reply->stops, out);
    if (reply->calls && reply->rules.one_call)
        reply->state = STOPPED;
    else
        pieces_add(out, PIECE_CALL, reply->call.name);
}

static void step_in_content(ReplyParser *reply, Pieces *out) {
    Scan *scan = &reply->scan;
    size_t start = scan->at;
    Opening opening = scan_opening(reply);
    if (scan->starved)
        return;
    if (!opening.opens) {
        pass_content(reply, opening, out);
    } else if (reply->on_trial && opening.quoting == NOT_QUOTED) {
        scan->at = start;
        end_trial_as_quoted(reply, out);
    } else {
        if (!reply->on_trial && opening.quoting == QUOTED_IF_CLOSED &&
            start >= reply->meant_until) {
            reply->held = (Held){start, reply->markdown};
            reply->on_trial = true;
        }
        reply->call_start = start;
        begin_call(reply, out);
    }
}

static void step_in_call(ReplyParser *reply, Pieces *out) {
    AUTO(pieces_free) Pieces unused = {0};
    out = reply->on_trial ? &unused : out;
    CallStatus status = call_step(&reply->call, &reply->scan, out);
    if (status == CALL_COMPLETE) {
        if (!reply->on_trial) {
            buffer_truncate(&reply->blanks, 0);
            reply->calls++;
        }
        markdown_skip_call(&reply->markdown);
        reply->after_reasoning = false;
        reply->after_call = true;
        reply->state = AFTER_CALL;
    } else if (status == CALL_MALFORMED) {
        if (reply->call.announced)
            pieces_add(out, PIECE_RETRACT, (Span){0});
        reply->text_until = reply->scan.at;
        reply->scan.at = reply->call_start;
        reply->state = IN_CONTENT;
    }
}

static void step_after_call(ReplyParser *reply) {
    if (call_skip_closer(&reply->call, &reply->scan) || reply->scan.starved)
        return;
    reply->in_list = *reply->scan.markup->between_calls && !reply->call.is_closed;
    reply->state = IN_CONTENT;
}

/* Channels: the formats whose replies may turn to reasoning at any point. Their tags are never
 * text.
 */

/* A later stretch of reasoning is a new paragraph. */
static void open_reasoning(ReplyParser *reply, Pieces *out) {
    if (reply_is_reasoning(reply))
        return;
    if (reply->has_content)
        release_blanks(reply, out);
    stops_flush(&reply->stops, out);
    buffer_truncate(&reply->blanks, 0);
    buffer_add_text(&reply->blanks, reply->has_reasoning ? "\n\n" : "");
    reply->state = IN_REASONING;
}

/* Gemma's. Its models also write a closer that closes nothing, and an opener without its word. */
static bool step_by_thought_tag(ReplyParser *reply, Pieces *out) {
    Scan *scan = &reply->scan;
    if (!scan_tag(scan, TAG_THINK))
        return !reply_is_reasoning(reply) && scan_tag(scan, TAG_END_THINK);
    scan_marker(scan, scan->markup->before_reasoning);
    scan_word(scan, "\n");
    if (!scan->starved)
        open_reasoning(reply, out);
    return true;
}

/* Harmony's. A message that has a recipient is a call, whatever its channel. */
static bool step_by_header(ReplyParser *reply, Pieces *out) {
    Scan *scan = &reply->scan;
    Header header = {0};
    bool ends = scan_tag(scan, TAG_END_THINK);
    if (!(ends || scan_header(scan, &header)) || scan->starved)
        return false;
    bool is_sent = header.recipient.length && !span_equals(header.recipient, "assistant");
    reset_call(reply);
    bool calls =
        is_sent && reply->rules.tools && call_open_message(&reply->call, scan, header.recipient);
    if (scan->starved || !(ends || is_sent || header.channel.length))
        return true;
    if (!is_sent && span_equals(header.channel, "analysis")) {
        open_reasoning(reply, out);
        return true;
    }
    if (reply_is_reasoning(reply))
        close_reasoning(reply, scan->at, out);
    reply->after_reasoning = !reply->has_content; /* so far there has been only markup */
    reply->state = ends ? AT_START : IN_CONTENT;
    if (calls) {
        reply->call_start = scan->at;
        begin_call(reply, out);
    } else if (!ends && reply->has_content) {
        buffer_truncate(&reply->blanks, 0);
        add_content(reply, span_of_text("\n\n"), out);
    }
    return true;
}

/* False, with the cursor where it was, if no such tag is here. */
static bool step_by_channel(ReplyParser *reply, Pieces *out) {
    Scan *scan = &reply->scan;
    size_t start = scan->at;
    if (!scan->markup->thinks_anywhere || reply->on_trial || reply->state == IN_THOUGHT_CALL ||
        (reply->state != AT_START && scan->text.data[start] != '<'))
        return false;
    if (reply->state == AT_START && !reply->rules.content_exact)
        scan_blanks(scan);
    bool has_headers = scan->markup->tags[TAG_MESSAGE];
    return (has_headers ? step_by_header : step_by_thought_tag)(reply, out) || scan->starved ||
           scan_back(scan, start);
}

static void step(ReplyParser *reply, Pieces *out) {
    if (reply->state == IN_CALL)
        step_in_call(reply, out);
    else if (reply->state == AFTER_CALL)
        step_after_call(reply);
    else if (step_by_channel(reply, out))
        return;
    else if (reply->state == AT_START)
        step_at_start(reply);
    else if (reply->state == IN_CONTENT)
        step_in_content(reply, out);
    else
        step_in_reasoning(reply, out);
}

/* Steps as far as the text allows. A call sees the end only if the model chose to end there. */
static void parse(ReplyParser *reply, bool ended, Pieces *out) {
    Scan *scan = &reply->scan;
    scan->starved = false;
    while (reply->state != STOPPED && (scan->at < scan->text.length || reply->state == IN_CALL)) {
        size_t start = scan->at;
        bool in_call = reply->state == IN_CALL || reply->state == AFTER_CALL;
        scan->ended = ended && !(scan->cut && in_call);
        step(reply, out);
        if (scan->starved) {
            scan->at = start;
            return;
        }
        if (reply->stops.hit)
            reply->state = STOPPED;
    }
}

/* Feeding */

static void take_bytes(ReplyParser *reply, Span bytes, bool ended) {
    buffer_add(&reply->unfinished, bytes.data, bytes.length);
    size_t used =
        utf8_add_repaired(&reply->text, reply->unfinished.data, reply->unfinished.length, ended);
    buffer_drop_front(&reply->unfinished, used);
    size_t added = reply->text.length - reply->tag_starts.length;
    memset(buffer_extend(&reply->tag_starts, added), false, added);
    reply->scan.text = span_of(&reply->text);
    reply->scan.tag_starts = reply->tag_starts.data;
}

bool reply_feed(ReplyParser *reply, Span bytes, Pieces *out) {
    take_bytes(reply, bytes, false);
    parse(reply, false, out);
    return reply->state != STOPPED;
}

bool reply_feed_tag(ReplyParser *reply, ControlTag tag, Pieces *out) {
    Span text = span_of_text(reply->rules.markup->tags[tag]);
    take_bytes(reply, text, false);
    reply->tag_starts.data[reply->text.length - text.length] = true;
    parse(reply, false, out);
    return reply->state != STOPPED;
}

/* Finishing */

static void finish_content(ReplyParser *reply, Pieces *out) {
    Scan *scan = &reply->scan;
    parse(reply, true, out);
    if (reply->on_trial) {
        scan->at = scan->text.length;
        if (scan->cut || markdown_step(&reply->markdown, '\n') == CODE_CLOSED)
            end_trial_as_quoted(reply, out);
        else
            end_trial_as_meant(reply);
        parse(reply, true, out);
    }
    if (reply->state == IN_CALL && !reply->call.announced)
        add_content(reply, text_between(reply, reply->call_start, scan->text.length), out);
}

/* The turn has ended with no answer. The calls in the held reasoning count if all of them are
 * complete and declared, and, where it was closed, if nothing follows them. */
static bool promote_calls(ReplyParser *reply, size_t end, Pieces *out) {
    const ReplyRules *rules = &reply->rules;
    ReplyParser *inner = reply_new(
        &(ReplyRules){.markup = rules->markup, .tools = rules->tools, .one_call = rules->one_call});
    inner->scan = reply->scan;
    inner->scan.text.length = end;
    inner->scan.at = reply->held.start;
    inner->markdown = reply->held.markdown;
    Pieces found = {0};
    finish_content(inner, &found);
    bool sound = inner->calls > 0 && (inner->after_call || !reply->thought_end);
    for (const Piece *piece = found.items; sound && piece < found.items + found.count; piece++)
        sound = piece->kind == PIECE_CALL
                    ? schema_find_function(rules->tools, span_of(&piece->text)) != NULL
                    : piece->kind != PIECE_RETRACT;
    for (const Piece *piece = found.items; sound && piece < found.items + found.count; piece++)
        if (piece->kind == PIECE_CONTENT)
            add_reasoning(reply, span_of(&piece->text), out);
        else
            pieces_add(out, piece->kind, span_of(&piece->text));
    reply->calls = sound ? inner->calls : 0;
    pieces_free(&found);
    reply_free(inner);
    return sound;
}

/* If the turn ends in a call that does not count, its text is the answer, as it would have been
 * after </think>. */
static void finish_thought_call(ReplyParser *reply, Pieces *out) {
    size_t end = reply->thought_end ? reply->thought_end : reply->text.length;
    if (!reply->scan.cut && promote_calls(reply, end, out))
        return;
    size_t answer = reply->scan.cut || reply->thought_end ? end : reply->call_start;
    add_reasoning(reply, text_between(reply, reply->held.start, answer), out);
    buffer_truncate(&reply->blanks, 0);
    add_content(reply, text_between(reply, answer, end), out);
}

bool reply_finish(ReplyParser *reply, bool cut, Pieces *out) {
    take_bytes(reply, (Span){0}, true);
    reply->scan.cut = cut;
    finish_content(reply, out);
    if (reply->state == IN_THOUGHT_CALL)
        finish_thought_call(reply, out);
    if ((reply->state == IN_CONTENT || reply->state == AT_START) && !reply->calls)
        release_blanks(reply, out);
    stops_flush(&reply->stops, out);
    return reply->state != STOPPED && !reply->stops.hit;
}

bool reply_has_calls(const ReplyParser *reply) {
    return reply->calls > 0;
}

bool reply_is_reasoning(const ReplyParser *reply) {
    return reply->state == IN_REASONING || reply->state == IN_THOUGHT_CALL;
}

ReplySection reply_part(const ReplyParser *reply) {
    if (reply->state == AT_START)
        return PART_UNKNOWN;
    bool in_gap = reply->after_reasoning && reply->state == IN_CONTENT &&
                  reply->scan.at == reply->text.length && !reply->unfinished.length;
    return reply_is_reasoning(reply) || in_gap ? PART_REASONING : PART_ANSWER;
}

void reply_heed_stops(ReplyParser *reply, bool heeds) {
    reply->stops.strings = heeds ? reply->rules.stops : NULL;
}

Span reply_stop_string(const ReplyParser *reply) {
    return reply->stops.hit ? span_of(reply->stops.hit) : span_of_text("");
}
