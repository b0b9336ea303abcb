/* With "name" first and then "arguments", as models are taught, the arguments stream as they come.
 * Any other object is read whole and then taken apart. */
#include <string.h>

#include "call.h"
#include "schema.h"
#include "value.h"

static bool skip_closer(Scan *scan) {
    return scan_token(scan, "}") || scan_token(scan, "</tool_call>");
}

/* Leaves the cursor on the brace of the object that step() is to read. */
static bool opens(Call *call, Scan *scan, bool at_line_start) {
    (void)at_line_start;
    size_t start = scan->at;
    if (!scan_word(scan, "<tool_call>") || !scan_token(scan, "{"))
        return scan_back(scan, start);
    size_t inside = scan->at;
    if (!(scan_token(scan, "\"name\"") && scan_token(scan, ":") &&
          scan_name(scan, "\"", '"', &call->name) && scan_token(scan, ",") &&
          scan_token(scan, "\"arguments\"") && scan_token(scan, ":") && scan_token(scan, "{"))) {
        call->name = (Span){0};
        scan->at = inside;
    }
    scan->at--;
    return true;
}

/* The arguments are out but for their last brace, which only valid JSON gets. */
static bool end_streamed(const Call *call, Pieces *out) {
    Buffer json = {0};
    bool valid = value_convert(span_of(&call->value), TYPE_OBJECT, &json) &&
                 strcmp(json.data, call->value.data) == 0;
    if (valid)
        buffer_add_byte(pieces_open(out, PIECE_ARGUMENTS), '}');
    buffer_free(&json);
    return valid;
}

static bool add_whole_call(json_object *object, Pieces *out) {
    const char *name = json_text(object, "name", ""), *text = "{}";
    json_object *arguments = json_member(object, "arguments");
    if (!arguments)
        arguments = json_member(object, "parameters");
    if (json_object_is_type(arguments, json_type_string))
        text = json_object_get_string(arguments);
    else if (arguments)
        text = json_object_to_json_string_ext(arguments, JSON_C_TO_STRING_NOSLASHESCAPE);
    Buffer json = {0};
    bool valid = *name && value_convert(span_of_text(text), TYPE_OBJECT, &json);
    if (valid) {
        buffer_add_text(pieces_open(out, PIECE_CALL), name);
        pieces_add(out, PIECE_ARGUMENTS, span_of(&json));
    }
    buffer_free(&json);
    return valid;
}

static bool end_whole(const Call *call, Pieces *out) {
    Buffer json = {0};
    json_object *object = NULL;
    Error ignored;
    bool valid = value_convert(span_of(&call->value), TYPE_OBJECT, &json) &&
                 json_parse(json.data, json.length, &object, &ignored) &&
                 add_whole_call(object, out);
    json_object_put(object);
    buffer_free(&json);
    return valid;
}

static CallStatus step(Call *call, Scan *scan, Pieces *out) {
    char byte;
    if (!scan_byte(scan, &byte))
        return scan->starved ? CALL_UNFINISHED : CALL_MALFORMED;
    if (byte == '<' && !call->json.in_string) {
        scan->at--;
        return CALL_MALFORMED;
    }
    size_t written = call->value.length;
    if (call->json.in_string && (unsigned char)byte < ' ')
        text_add_escaped(&call->value, byte); /* models leave newlines raw */
    else
        buffer_add_byte(&call->value, byte);

    if (byte == '"' && !call->json.escaped)
        call->json.in_string = !call->json.in_string;
    call->json.escaped = call->json.in_string && byte == '\\' && !call->json.escaped;
    if (!call->json.in_string)
        call->json.depth += (byte == '{') - (byte == '}');

    if (call->json.depth == 0) {
        bool valid = call->announced ? end_streamed(call, out) : end_whole(call, out);
        return valid ? CALL_COMPLETE : CALL_MALFORMED;
    }
    if (call->announced)
        buffer_add_text(pieces_open(out, PIECE_ARGUMENTS), call->value.data + written);
    return CALL_UNFINISHED;
}

const CallForm json_call_form = {opens, step, skip_closer};
