/* A client resends its history, so one refusal would end the conversation: whatever has a plain
 * meaning is served. All that is not rewritten passes through, in its order and spelling. */
#include "base/memory.h"
#include "parts.h"

static void put_string(json_object *object, const char *key, Span text) {
    json_object_object_add(object, key, json_of_span(text));
}

/* Reasoning */

/* A string, or blocks that hold one. What is signed or encrypted is another server's, and lost. */
static void add_thought(Buffer *out, json_object *value) {
    static const char *const keys[] = {"thinking", "text", "reasoning", "content", "summary"};
    text_add(out, span_of_json(value));
    for (size_t i = 0; i < json_count(value); i++)
        add_thought(out, json_object_array_get_idx(value, i));
    size_t before = out->length;
    for (size_t i = 0; i < COUNT_OF(keys) && out->length == before; i++)
        if (json_member(value, keys[i]))
            add_thought(out, json_member(value, keys[i]));
}

/* Clients echo it under several names, and often under two at once. `thought` has any that was
 * among the content's parts. */
static void unify_reasoning(json_object *message, Buffer *thought) {
    static const char *const names[] = {"reasoning_content", "reasoning",
                                        "reasoning_text",    "thinking",
                                        "reasoning_details", "thinking_blocks"};
    bool is_given = json_typed(message, names[0], json_type_string);
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (!thought->length)
            add_thought(thought, json_member(message, names[i]));
        if (i > 0)
            json_object_object_del(message, names[i]);
    }
    if (thought->length)
        put_string(message, names[0], span_of(thought));
    else if (!is_given)
        json_object_object_del(message, names[0]);
}

/* Content */

typedef enum { PART_TEXT, PART_NOTE, PART_THOUGHT } PartKind;

static const struct {
    const char *type;
    PartKind kind;
    const char *text; /* the key of the text, or the note */
} part_types[] = {
    {"text", PART_TEXT, "text"},
    {"input_text", PART_TEXT, "text"},
    {"output_text", PART_TEXT, "text"},
    {"refusal", PART_TEXT, "refusal"},
    {"image_url", PART_NOTE, "[image omitted]"},
    {"image", PART_NOTE, "[image omitted]"},
    {"input_image", PART_NOTE, "[image omitted]"},
    {"input_audio", PART_NOTE, "[audio omitted]"},
    {"audio", PART_NOTE, "[audio omitted]"},
    {"audio_url", PART_NOTE, "[audio omitted]"},
    {"video", PART_NOTE, "[video omitted]"},
    {"video_url", PART_NOTE, "[video omitted]"},
    {"file", PART_NOTE, "[file omitted]"},
    {"input_file", PART_NOTE, "[file omitted]"},
    {"document", PART_NOTE, "[file omitted]"},
    {"thinking", PART_THOUGHT, NULL},
    {"reasoning", PART_THOUGHT, NULL},
    {"redacted_thinking", PART_THOUGHT, NULL},
};

static bool add_part(const Field *part, Buffer *text, Buffer *thought) {
    text_add(text, span_of_json(part->value));
    if (!part->value || field_is(part, json_type_string))
        return true;
    Field type = field_member(part, "type");
    if (!type.value && json_typed(part->value, "text", json_type_string)) {
        text_add(text, span_of_json(json_member(part->value, "text")));
        return true;
    }
    if (!field_require(part, json_type_object) || !field_require(&type, json_type_string))
        return false;
    for (size_t i = 0; i < COUNT_OF(part_types); i++) {
        if (!field_equals(&type, part_types[i].type))
            continue;
        if (part_types[i].kind == PART_TEXT) {
            Field words = field_member(part, part_types[i].text);
            text_add(text, span_of_json(words.value));
            return field_allow(&words, json_type_string);
        }
        if (part_types[i].kind == PART_NOTE)
            buffer_add_text(text, part_types[i].text);
        else
            add_thought(thought, part->value);
        return true;
    }
    return field_unsupported(&type, "is '%.64s', which is not supported", field_text(&type).data);
}

static bool add_parts(const Field *content, Buffer *text, Buffer *thought) {
    if (field_is(content, json_type_object))
        return add_part(content, text, thought);
    if (!field_is(content, json_type_array))
        return field_invalid(content, "must be a string, an array of parts or null");
    for (size_t i = 0; i < json_count(content->value); i++) {
        Field part = field_item(content, i);
        if (!add_part(&part, text, thought))
            return false;
    }
    return true;
}

/* Whether a tool's result is data of its own, rather than parts. */
static bool is_data(const json_object *content) {
    if (!json_object_is_type(content, json_type_array))
        return strcmp(json_text(content, "type", ""), "text") != 0;
    for (size_t i = 0; i < json_count(content); i++)
        if (!json_typed(json_object_array_get_idx(content, i), "type", json_type_string))
            return true;
    return false;
}

static bool flatten_content(const Field *message, Buffer *thought) {
    Field content = field_member(message, "content"), role = field_member(message, "role");
    if (field_is(&content, json_type_string))
        return true;
    if (!content.value) {
        json_object *refusal = json_typed(message->value, "refusal", json_type_string);
        json_object_object_add(message->value, "content", json_object_get(refusal));
        return true;
    }
    if (field_equals(&role, "tool") && is_data(content.value)) {
        put_string(message->value, "content", compact_json(content.value));
        return true;
    }
    Buffer text = {0};
    bool ok = add_parts(&content, &text, thought);
    put_string(message->value, "content", span_of(&text));
    buffer_free(&text);
    return ok;
}

/* Calls */

static json_object *call_of(json_object *function) {
    json_object *call = json_object_new_object();
    json_put_text(call, "type", "function");
    json_object_object_add(call, "function", json_object_get(function));
    return call;
}

/* A custom tool takes one text. */
static void translate_custom(json_object *call) {
    json_object *custom = json_typed(call, "custom", json_type_object);
    if (!custom || json_member(call, "function"))
        return;
    json_object *arguments = json_object_new_object();
    json_object_object_add(arguments, "input", json_object_get(json_member(custom, "input")));
    json_object_object_add(custom, "arguments", arguments);
    json_object_object_del(custom, "input");
    json_object_object_add(call, "function", json_object_get(custom));
    json_object_object_del(call, "custom");
}

/* Clients that gather a stream by index leave holes, names out, and types doubled. */
static bool keep_call(const Field *call, json_object *kept) {
    if (!call->value)
        return true;
    translate_custom(call->value);
    Field function = field_member(call, "function"), name = field_member(&function, "name");
    if (!field_require(call, json_type_object) || !field_require(&function, json_type_object) ||
        !field_allow(&name, json_type_string))
        return false;
    if (!name.value)
        json_put_text(function.value, "name", "");
    json_put_text(call->value, "type", "function");
    json_object_array_add(kept, json_object_get(call->value));
    return true;
}

static bool read_calls(const Field *message) {
    json_object *old_style = json_typed(message->value, "function_call", json_type_object);
    if (old_style && !json_count(json_member(message->value, "tool_calls"))) {
        json_object *one = json_object_new_array();
        json_object_array_add(one, call_of(old_style));
        json_object_object_add(message->value, "tool_calls", one);
    }
    Field calls = field_member(message, "tool_calls");
    bool ok = field_allow(&calls, json_type_array);
    json_object *kept = calls.value ? json_object_new_array() : NULL;
    for (size_t i = 0; ok && i < json_count(calls.value); i++) {
        Field call = field_item(&calls, i);
        ok = keep_call(&call, kept);
    }
    if (json_count(kept))
        json_object_object_add(message->value, "tool_calls", json_object_get(kept));
    else
        json_object_object_del(message->value, "tool_calls"); /* templates test for the key */
    json_object_put(kept);
    return ok;
}

/* Messages */

static bool read_role(const Field *message) {
    static const char *const roles[] = {"system", "developer", "user", "assistant", "tool"};
    Field role = field_member(message, "role");
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        if (field_equals(&role, roles[i]))
            return true;
    if (!field_equals(&role, "function"))
        return field_invalid(&role, "must be system, developer, user, assistant or tool");
    json_put_text(message->value, "role", "tool");
    return true;
}

static bool read_message(const Field *message) {
    Buffer thought = {0};
    bool ok = field_require(message, json_type_object) && read_role(message) &&
              flatten_content(message, &thought) && read_calls(message);
    if (ok)
        unify_reasoning(message->value, &thought);
    buffer_free(&thought);
    return ok;
}

bool history_read(const Field *messages) {
    if (!field_require(messages, json_type_array))
        return false;
    for (size_t i = 0; i < json_count(messages->value); i++) {
        Field message = field_item(messages, i);
        if (!read_message(&message))
            return false;
    }
    return json_count(messages->value) || field_invalid(messages, "must not be empty");
}
