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
    size_t start = scan->at;
    bool wrapped = scan_word(scan, "<tool_call>");
    if (!(wrapped || (at_line_start && !call->needs_tag)) || !scan_token(scan, "{"))
        return scan_back(scan, start);
    size_t inside = scan->at;
    bool in_order = scan_token(scan, "\"name\"") && scan_token(scan, ":") &&
                    scan_name(scan, "\"", '"', &call->name) && scan_token(scan, ",") &&
                    scan_token(scan, "\"arguments\"") && scan_token(scan, ":") &&
                    scan_token(scan, "{");
    if (!wrapped && !(in_order && schema_find_function(call->tools, call->name)))
        return scan_back(scan, start);
    if (!in_order) {
        call->name = (Span){0};
        scan->at = inside;
    }
    scan->at--;
    return true;
}

/* The arguments are out but for their last brace, which only valid JSON gets. */
static bool end_streamed(const Call *call, Pieces *out) {
    Buffer json = {0};
    bool valid = value_convert(span_of(&call->json.text), IS_OBJECT, &json) &&
                 strcmp(json.data, call->json.text.data) == 0;
    if (valid)
        call_end_arguments(!value_has_usual_layout(span_of(&json)), out);
    buffer_free(&json);
    return valid;
}

/* `object` is `json`, parsed. Arguments are taken from the text, where numbers keep their digits.
 */
static bool add_whole_call(Span json, const json_object *object, Pieces *out) {
    const char *name = json_text(object, "name", "");
    const char *key = json_member(object, "arguments") ? "arguments" : "parameters";
    Span given = json_member(object, key) ? value_find_member(json, key) : span_of_text("{}");
    if (json_text(object, key, NULL))
        given = span_of_text(json_text(object, key, NULL));
    Buffer arguments = {0};
    bool valid = *name && value_convert(given, IS_OBJECT, &arguments);
    if (valid) {
        buffer_add_text(pieces_open(out, PIECE_CALL), name);
        pieces_add(out, PIECE_ARGUMENTS, span_of(&arguments));
    }
    buffer_free(&arguments);
    return valid;
}

static bool end_whole(const Call *call, Pieces *out) {
    Buffer json = {0};
    json_object *object = NULL;
    Error ignored;
    bool valid = value_convert(span_of(&call->json.text), IS_OBJECT, &json) &&
                 json_parse(json.data, json.length, &object, &ignored) &&
                 add_whole_call(span_of(&json), object, out);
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
    size_t written = call->json.text.length;
    if (call->json.in_string && (unsigned char)byte < ' ')
        text_add_escaped(&call->json.text, byte); /* models leave newlines raw */
    else
        buffer_add_byte(&call->json.text, byte);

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
        buffer_add_text(pieces_open(out, PIECE_ARGUMENTS), call->json.text.data + written);
    return CALL_UNFINISHED;
}

const CallForm json_call_form = {opens, step, skip_closer};
