/* The form only looks like XML: values are raw bytes with no escapes, and may quote the tags. So
 * a closer counts only where the rest of a call follows it. */
#include <string.h>

#include "call.h"
#include "schema.h"
#include "value.h"

enum { MAX_REPEATED_CLOSERS = 4 };

/* a value that may still convert after so many bytes waits for its end */
enum { MAX_UNDECIDED = 256 };

static bool scan_key(Scan *scan, Span *key) {
    return scan_name(scan, "<parameter=", '>', key);
}

static bool scan_call_closer(Scan *scan) {
    return scan_token(scan, "</function>") || scan_token(scan, "</tool_call>");
}

static bool skip_closer(Scan *scan) {
    return scan_call_closer(scan) || scan_token(scan, "</parameter>");
}

/* A streamed call can't be taken back, so it opens only once its body begins as it should. */
static bool opens(Call *call, Scan *scan, bool at_line_start) {
    size_t start = scan->at;
    bool wrapped = scan_word(scan, "<tool_call>");
    if (!(wrapped || at_line_start) || !scan_name(scan, "<function=", '>', &call->name))
        return scan_back(scan, start);
    call->xml.function = schema_find_function(call->tools, call->name);
    size_t body = scan->at;
    Span key;
    bool begins = (wrapped || call->xml.function) && (scan_key(scan, &key) || skip_closer(scan));
    scan->at = begins ? body : start;
    return begins;
}

static bool is_awaited(const Call *call, Span key) {
    Buffer line = {0};
    buffer_printf(&line, "\n%.*s\n", (int)key.length, key.data);
    bool seen = strstr(buffer_text(&call->xml.keys), line.data);
    buffer_free(&line);
    return !seen && schema_find_parameter(call->xml.function, key).declared;
}

/* The _follows functions look ahead and leave the cursor where it was. */
static bool next_call_follows(Scan *scan) {
    size_t start = scan->at;
    bool found =
        scan_end(scan) || scan_token(scan, "<tool_call>") || scan_token(scan, "<function=");
    scan->at = start;
    return found;
}

/* What may come after a proper </parameter>. */
static bool rest_follows(Scan *scan) {
    size_t start = scan->at;
    for (int i = 0; i < MAX_REPEATED_CLOSERS && scan_token(scan, "</parameter>"); i++)
        continue;
    Span key;
    bool found = scan_key(scan, &key) || scan_token(scan, "</function>") || scan_end(scan) ||
                 (scan_token(scan, "</tool_call>") && next_call_follows(scan));
    scan->at = start;
    return found;
}

/* A next line that has only one reading, even with no </parameter> before it. */
static bool sure_rest_follows(const Call *call, Scan *scan) {
    size_t start = scan->at;
    bool found = false;
    Span key;
    if (scan_word(scan, "\n</function>"))
        found = scan_token(scan, "</tool_call>") || next_call_follows(scan);
    else if (scan_word(scan, "\n<") && !scan_back(scan, start))
        found = scan_key(scan, &key) && is_awaited(call, key);
    scan->at = start;
    return found;
}

static bool scan_value_end(const Call *call, Scan *scan) {
    size_t start = scan->at;
    if (scan_word(scan, "\n</parameter>"))
        return rest_follows(scan) || scan_back(scan, start);
    if (scan_word(scan, "</parameter>"))
        return (call->xml.one_line ? rest_follows(scan) : sure_rest_follows(call, scan)) ||
               scan_back(scan, start);
    return sure_rest_follows(call, scan);
}

static void add_escaped(Buffer *json, const Buffer *text) {
    for (size_t i = 0; i < text->length; i++)
        text_add_escaped(json, text->data[i]);
}

static void add_to_value(Call *call, char byte, Pieces *out) {
    if (call->xml.streaming) {
        text_add_escaped(pieces_open(out, PIECE_ARGUMENTS), byte);
        return;
    }
    Buffer *text = &call->xml.argument.text;
    buffer_add_byte(text, byte);
    if (is_blank(byte) || call->xml.holding || text->length > MAX_UNDECIDED ||
        value_may_convert(span_of(text), call->xml.types))
        return;
    Buffer *json = pieces_open(out, PIECE_ARGUMENTS);
    buffer_add_byte(json, '"');
    add_escaped(json, text);
    call->xml.streaming = true;
}

static void write_key(const Argument *argument, bool is_first, Pieces *out) {
    Buffer *json = pieces_open(out, PIECE_ARGUMENTS);
    buffer_add_text(json, is_first ? "" : ",");
    text_add_quoted(json, span_of(&argument->key));
    buffer_add_byte(json, ':');
}

static void write_value(Call *call, const Argument *argument, Pieces *out) {
    Span converted = span_of(&argument->converted);
    if (converted.length)
        pieces_add(out, PIECE_ARGUMENTS, converted);
    else
        text_add_quoted(pieces_open(out, PIECE_ARGUMENTS), span_of(&argument->text));
    call->xml.own_layout |= !value_has_usual_layout(converted);
}

static void end_value(Call *call, Pieces *out) {
    Argument *argument = &call->xml.argument;
    call->xml.state = XML_BETWEEN;
    if (call->xml.holding) {
        buffer_add(&call->xml.held, argument, sizeof *argument);
        *argument = (Argument){0};
    } else if (call->xml.streaming) {
        buffer_add_byte(pieces_open(out, PIECE_ARGUMENTS), '"');
    } else {
        readings_choose(call->xml.function, argument, 1, false);
        write_value(call, argument, out);
    }
}

static void write_held(Call *call, Pieces *out) {
    Argument *held = (Argument *)call->xml.held.data;
    size_t count = call->xml.held.length / sizeof *held;
    readings_choose(call->xml.function, held, count, true);
    for (size_t i = 0; i < count; i++) {
        write_key(&held[i], !i, out);
        write_value(call, &held[i], out);
    }
}

static CallStatus step_in_value(Call *call, Scan *scan, Pieces *out) {
    char byte = 0;
    bool ends = scan_value_end(call, scan), more = ends || scan_byte(scan, &byte);
    if (scan->starved)
        return CALL_UNFINISHED;
    if (!more)
        return CALL_MALFORMED; /* nothing says that the value is whole */
    if (ends) {
        end_value(call, out);
        return CALL_UNFINISHED;
    }
    bool first = call->xml.state == XML_VALUE_START;
    call->xml.state = XML_VALUE;
    if (first && byte == '\n')
        call->xml.one_line = false;
    else
        add_to_value(call, byte, out);
    return CALL_UNFINISHED;
}

static void begin_value(Call *call, Span key, Pieces *out) {
    bool is_first = !call->xml.keys.length;
    argument_free(&call->xml.argument);
    buffer_add(&call->xml.argument.key, key.data, key.length);
    buffer_printf(&call->xml.keys, "\n%.*s\n", (int)key.length, key.data);
    Parameter parameter = schema_find_parameter(call->xml.function, key);
    call->xml.types = parameter.types;
    if (is_first) {
        buffer_add_byte(pieces_open(out, PIECE_ARGUMENTS), '{');
        call->xml.holding = parameter.depends;
    }
    if (!call->xml.holding)
        write_key(&call->xml.argument, is_first, out);
    call->xml.state = XML_VALUE_START;
    call->xml.one_line = true;
    call->xml.streaming = false;
}

static CallStatus step_between_values(Call *call, Scan *scan, Pieces *out) {
    if (scan_token(scan, "</parameter>"))
        return CALL_UNFINISHED;
    Span key;
    bool parameter = scan_key(scan, &key);
    bool closed = !parameter && (scan_call_closer(scan) || scan_end(scan));
    if (scan->starved)
        return CALL_UNFINISHED;
    if (parameter) {
        begin_value(call, key, out);
        return CALL_UNFINISHED;
    }
    if (!closed)
        return CALL_MALFORMED;
    if (!call->xml.keys.length)
        buffer_add_byte(pieces_open(out, PIECE_ARGUMENTS), '{');
    write_held(call, out);
    call_end_arguments(call->xml.own_layout, out);
    return CALL_COMPLETE;
}

static CallStatus step(Call *call, Scan *scan, Pieces *out) {
    return call->xml.state == XML_BETWEEN ? step_between_values(call, scan, out)
                                          : step_in_value(call, scan, out);
}

const CallForm xml_call_form = {opens, step, skip_closer};
