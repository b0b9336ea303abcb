#include "reply.h"

#include <string.h>

#include "base/memory.h"
#include "base/utf8.h"
#include "schema.h"

typedef enum {
    AT_START,
    IN_REASONING,
    IN_THOUGHT_CALL, /* reasoning from `mark` on, held until it shows whether its call is meant */
    IN_CONTENT,
    IN_CALL, /* which began at `mark` */
    AFTER_CALL,
    STOPPED,
} State;

struct Reply {
    ReplyRules rules;
    State state;
    Buffer unfinished; /* the start of a character */
    Buffer text;       /* all that was fed, as valid UTF-8 */
    Scan scan;
    size_t mark;
    Buffer blanks; /* held, since those around reasoning and calls are only layout */
    bool has_reasoning, has_content;
    bool after_reasoning; /* nothing but newlines since </think> */
    int calls;            /* complete ones */
    Call call;
    StopFilter stops;
};

Reply *reply_new(const ReplyRules *rules) {
    Reply *reply = xcalloc(1, sizeof *reply);
    reply->rules = *rules;
    if (!json_count(rules->tools))
        reply->rules.call_form = NULL;
    reply->state = rules->in_reasoning ? IN_REASONING : rules->may_think ? AT_START : IN_CONTENT;
    reply->stops.strings = rules->stops;
    return reply;
}

static void reset_call(Reply *reply) {
    call_free(&reply->call);
    reply->call = (Call){.tools = reply->rules.tools, .needs_tag = reply->rules.calls_enforced};
}

void reply_free(Reply *reply) {
    if (!reply)
        return;
    reset_call(reply);
    buffer_free(&reply->unfinished);
    buffer_free(&reply->text);
    buffer_free(&reply->blanks);
    buffer_free(&reply->stops.held);
    free(reply);
}

static void add_reasoning(Reply *reply, Span text, Pieces *out) {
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

static void release_blanks(Reply *reply, Pieces *out) {
    if (reply->has_content || !reply->calls)
        stops_pass(&reply->stops, span_of(&reply->blanks), out);
    buffer_truncate(&reply->blanks, 0);
}

static void add_content(Reply *reply, Span text, Pieces *out) {
    if (reply->calls && reply->rules.calls_alone)
        return;
    for (size_t i = 0; i < text.length; i++) {
        reply->after_reasoning &= text.data[i] == '\n';
        if (reply->after_reasoning)
            continue;
        if (reply->rules.call_form && is_blank(text.data[i])) {
            buffer_add_byte(&reply->blanks, text.data[i]);
            continue;
        }
        release_blanks(reply, out);
        stops_pass(&reply->stops, (Span){text.data + i, 1}, out);
        reply->has_content = true;
    }
}

static bool scan_call_opening(Reply *reply) {
    const Scan *scan = &reply->scan;
    const char *here = scan->text.data + scan->at;
    if (!reply->rules.call_form || (*here != '<' && *here != '{') ||
        (reply->rules.content_enforced && reply->has_content))
        return false;
    reset_call(reply);
    bool at_line_start = !scan->at || here[-1] == '\n' || reply->after_reasoning;
    return reply->rules.call_form->opens(&reply->call, &reply->scan, at_line_start);
}

/* Each step_ function reads a byte or a tag. When that starves the scan, it changes nothing. */
static void step_at_start(Reply *reply) {
    bool thinks = scan_token(&reply->scan, "<think>");
    if (!reply->scan.starved)
        reply->state = thinks ? IN_REASONING : IN_CONTENT;
}

static void step_in_reasoning(Reply *reply, Pieces *out) {
    Scan *scan = &reply->scan;
    size_t start = scan->at;
    bool holding = reply->state == IN_THOUGHT_CALL;
    bool closes = scan_word(scan, "</think>");
    bool calls = !closes && !holding && scan_call_opening(reply);
    if (scan->starved)
        return;
    if (closes) {
        if (holding)
            add_reasoning(reply, (Span){scan->text.data + reply->mark, start - reply->mark}, out);
        buffer_truncate(&reply->blanks, 0);
        reply->after_reasoning = true;
        reply->state = IN_CONTENT;
    } else if (calls) {
        reply->mark = start;
        reply->state = IN_THOUGHT_CALL;
    } else {
        scan->at++;
        if (!holding)
            add_reasoning(reply, scan_since(scan, start), out);
    }
}

static void step_in_content(Reply *reply, Pieces *out) {
    Scan *scan = &reply->scan;
    size_t start = scan->at;
    bool calls = scan_call_opening(reply);
    if (scan->starved)
        return;
    if (!calls) {
        scan->at++;
        add_content(reply, scan_since(scan, start), out);
        return;
    }
    stops_flush(&reply->stops, out);
    if (reply->calls && reply->rules.one_call) {
        reply->state = STOPPED;
        return;
    }
    reply->call.announced = reply->call.name.length > 0;
    pieces_add(out, PIECE_CALL, reply->call.name);
    reply->mark = start;
    reply->state = IN_CALL;
}

static void step_in_call(Reply *reply, Pieces *out) {
    CallStatus status = reply->rules.call_form->step(&reply->call, &reply->scan, out);
    if (status == CALL_COMPLETE) {
        buffer_truncate(&reply->blanks, 0);
        reply->calls++;
        reply->state = AFTER_CALL;
    } else if (status == CALL_MALFORMED) {
        if (reply->call.announced)
            pieces_add(out, PIECE_RETRACT, (Span){0});
        add_content(reply, scan_since(&reply->scan, reply->mark), out);
        reply->state = IN_CONTENT;
    }
}

static void step_after_call(Reply *reply) {
    if (!reply->rules.call_form->skip_closer(&reply->scan) && !reply->scan.starved)
        reply->state = IN_CONTENT;
}

/* Steps as far as the text allows. A call sees the end only if the model chose to end there. */
static void parse(Reply *reply, bool ended, bool cut, Pieces *out) {
    Scan *scan = &reply->scan;
    scan->text = span_of(&reply->text);
    scan->starved = false;
    while (reply->state != STOPPED && (scan->at < scan->text.length || reply->state == IN_CALL)) {
        size_t start = scan->at;
        bool in_call = reply->state == IN_CALL || reply->state == AFTER_CALL;
        scan->ended = ended && !(cut && in_call);
        if (reply->state == AT_START)
            step_at_start(reply);
        else if (reply->state == IN_CONTENT)
            step_in_content(reply, out);
        else if (reply->state == IN_CALL)
            step_in_call(reply, out);
        else if (reply->state == AFTER_CALL)
            step_after_call(reply);
        else
            step_in_reasoning(reply, out);
        if (scan->starved) {
            scan->at = start;
            return;
        }
        if (reply->stops.hit)
            reply->state = STOPPED;
    }
}

static void take_bytes(Reply *reply, Span bytes, bool ended) {
    buffer_add(&reply->unfinished, bytes.data, bytes.length);
    size_t used =
        utf8_add_repaired(&reply->text, reply->unfinished.data, reply->unfinished.length, ended);
    buffer_drop_front(&reply->unfinished, used);
}

bool reply_feed(Reply *reply, Span bytes, Pieces *out) {
    take_bytes(reply, bytes, false);
    parse(reply, false, false, out);
    return reply->state != STOPPED;
}

/* The model has ended its turn without </think>. The calls in `thought` count if all of them are
 * complete and declared. */
static bool promote_calls(Reply *reply, Span thought, Pieces *out) {
    const ReplyRules *rules = &reply->rules;
    Reply *trial = reply_new(&(ReplyRules){
        .call_form = rules->call_form, .tools = rules->tools, .one_call = rules->one_call});
    Pieces found = {0};
    reply_feed(trial, thought, &found);
    reply_finish(trial, false, &found);
    bool sound = trial->calls > 0;
    for (const Piece *piece = found.items; sound && piece < found.items + found.count; piece++)
        sound = piece->kind == PIECE_CALL
                    ? schema_find_function(rules->tools, span_of(&piece->text)) != NULL
                    : piece->kind != PIECE_RETRACT;
    for (const Piece *piece = found.items; sound && piece < found.items + found.count; piece++)
        if (piece->kind == PIECE_CONTENT)
            add_reasoning(reply, span_of(&piece->text), out);
        else
            pieces_add(out, piece->kind, span_of(&piece->text));
    reply->calls = sound ? trial->calls : 0;
    pieces_free(&found);
    reply_free(trial);
    return sound;
}

bool reply_finish(Reply *reply, bool cut, Pieces *out) {
    take_bytes(reply, (Span){0}, true);
    parse(reply, true, cut, out);
    Span held = scan_since(&reply->scan, reply->mark);
    if (reply->state == IN_THOUGHT_CALL && (cut || !promote_calls(reply, held, out)))
        add_reasoning(reply, held, out);
    if (reply->state == IN_CALL && !reply->call.announced)
        add_content(reply, held, out);
    if (reply->state == IN_CONTENT && !reply->calls)
        release_blanks(reply, out);
    stops_flush(&reply->stops, out);
    return reply->state != STOPPED && !reply->stops.hit;
}

bool reply_has_calls(const Reply *reply) {
    return reply->calls > 0;
}

bool reply_is_reasoning(const Reply *reply) {
    return reply->state == IN_REASONING || reply->state == IN_THOUGHT_CALL;
}

Span reply_stop_string(const Reply *reply) {
    return reply->stops.hit ? span_of(reply->stops.hit) : span_of_text("");
}
