/* The content of messages. */
#include "conversation.h"

void content_free(ChatContent *content) {
    buffer_free(&content->text);
    buffer_free(&content->thought);
    ids_free(&content->images);
}

ChatMessage *content_add_message(const ChatContent *content) {
    ChatMessage *message =
        conversation_add(content->conversation, content->role, span_of(&content->text));
    ids_add(&message->images, content->images.ids, content->images.count);
    if ((message->has_reasoning = content->thought.length))
        text_add(&message->reasoning, span_of(&content->thought));
    if (content->role == CHAT_USER)
        content->conversation->medium = content->medium;
    return message;
}

void content_add_to_turn(const ChatContent *content) {
    if (!content->text.length && !content->thought.length)
        return;
    ChatMessage *turn = conversation_turn(content->conversation);
    text_add_paragraph(&turn->text, span_of(&content->text));
    text_add_paragraph(&turn->reasoning, span_of(&content->thought));
    turn->has_reasoning = turn->reasoning.length;
}

Span without_billing_line(Span text) {
    if (!span_starts_with(text, "x-anthropic-billing-header:"))
        return text;
    size_t line = MIN(strcspn(text.data, "\n") + 1, text.length);
    return (Span){text.data + line, text.length - line};
}

static void add_text(ChatContent *content, Span text) {
    bool opens_system =
        (content->role == CHAT_SYSTEM || content->role == CHAT_DEVELOPER) && !content->text.length;
    text_add(&content->text, opens_system ? without_billing_line(text) : text);
}

void content_add_thought(ChatContent *content, json_object *value) {
    static const char *const keys[] = {"thinking", "text", "reasoning", "content", "summary"};
    size_t before = content->thought.length;
    text_add(&content->thought, span_of_json(value));
    for (size_t i = 0; i < json_count(value); i++)
        content_add_thought(content, json_object_array_get_idx(value, i));
    for (size_t i = 0; i < COUNT_OF(keys) && content->thought.length == before; i++)
        if (json_member(value, keys[i]))
            content_add_thought(content, json_member(value, keys[i]));
}

/* Media */

static const char an_image[] = "an image";

/* Leaves a note where the model can't be shown what was sent. `kind` begins with its article. */
static void omit(ChatContent *content, const char *kind, Field place) {
    buffer_printf(&content->text, "[%s omitted]", strchr(kind, ' ') + 1);
    if (!content->medium.kind)
        content->medium = (Medium){kind, place};
}

/* No template has a place for an image that the assistant made. */
void content_read_image(ChatContent *content, Field part) {
    Conversation *conversation = content->conversation;
    if (!conversation->model->takes_images || content->role == CHAT_ASSISTANT) {
        omit(content, an_image, part);
    } else if (content->role != CHAT_USER && content->role != CHAT_TOOL) {
        field_unsupported(part,
                          "is an image, which only a user's message or a tool's result may hold");
    } else {
        ids_push(&content->images, (int32_t)content->text.length);
        ids_push(&content->images, images_add(conversation->images, part));
    }
}

/* The model would answer as if it had seen it. A note will do for one that is history. */
void conversation_refuse_medium(const Conversation *conversation) {
    const Capabilities *model = conversation->model;
    const Medium *medium = &conversation->medium;
    if (medium->kind == an_image && *model->no_images)
        field_unsupported(medium->place, "is an image, but %s", model->no_images);
    else if (medium->kind)
        field_unsupported(medium->place, "is %s, but this model reads only text%s", medium->kind,
                          model->takes_images ? " and images" : "");
}

/* Parts */

typedef enum {
    PART_TEXT,
    PART_THOUGHT,
    PART_MEDIUM,
    PART_DOCUMENT, /* a medium, unless its source is text */
    PART_SEARCH_RESULT,
    PART_TOOL_REFERENCE,
    PART_SUMMARY, /* of the history before it */
    PART_SKIPPED,
} PartKind;

typedef struct {
    const char *type;
    PartKind kind;
    const char *detail; /* the key of the text, or the kind of medium */
} PartType;

static const PartType part_types[] = {
    {"text", PART_TEXT, "text"},
    {"input_text", PART_TEXT, "text"},
    {"output_text", PART_TEXT, "text"},
    {"refusal", PART_TEXT, "refusal"},
    {"thinking", PART_THOUGHT, NULL},
    {"reasoning", PART_THOUGHT, NULL},
    {"reasoning_text", PART_THOUGHT, NULL},
    {"summary_text", PART_THOUGHT, NULL},
    {"image", PART_MEDIUM, an_image},
    {"image_url", PART_MEDIUM, an_image},
    {"input_image", PART_MEDIUM, an_image},
    {"audio", PART_MEDIUM, "some audio"},
    {"audio_url", PART_MEDIUM, "some audio"},
    {"input_audio", PART_MEDIUM, "some audio"},
    {"video", PART_MEDIUM, "a video"},
    {"video_url", PART_MEDIUM, "a video"},
    {"input_video", PART_MEDIUM, "a video"},
    {"file", PART_MEDIUM, "a file"},
    {"input_file", PART_MEDIUM, "a file"},
    {"container_upload", PART_MEDIUM, "a file"},
    {"browser_state", PART_MEDIUM, "a browser state"},
    {"document", PART_DOCUMENT, "a document"},
    {"search_result", PART_SEARCH_RESULT, NULL},
    {"tool_reference", PART_TOOL_REFERENCE, NULL},
    {"compaction", PART_SUMMARY, NULL},
    {"redacted_thinking", PART_SKIPPED, NULL},
    {"encrypted_content", PART_SKIPPED, NULL},
    {"fallback", PART_SKIPPED, NULL},
};

/* NULL if it has none that we know. */
static const PartType *type_of(json_object *part) {
    Span type = span_of_json(json_member(part, "type"));
    for (size_t i = 0; type.length && i < COUNT_OF(part_types); i++)
        if (span_equals(type, part_types[i].type))
            return &part_types[i];
    return NULL;
}

static void add_line(ChatContent *content, Field part, const char *key) {
    const char *line = json_text(part.value, key, "");
    if (*line)
        buffer_printf(&content->text, "%s\n", line);
}

static void read_document(ChatContent *content, Field part, const char *kind) {
    Field source = field_member(part, "source");
    add_line(content, part, "title");
    add_line(content, part, "context");
    if (json_says(source.value, "type", "text"))
        add_text(content, field_allow_text(source, "data"));
    else if (json_says(source.value, "type", "content"))
        content_read(content, field_member(source, "content"));
    else
        omit(content, kind, part);
    buffer_add_byte(&content->text, '\n');
}

static void read_unlisted(ChatContent *content, Field part) {
    Field type = field_member(part, "type"), text = field_member(part, "text");
    Span name = field_text(type);
    bool is_hosted = span_ends_with(name, "_tool_use") || span_ends_with(name, "_tool_result") ||
                     span_starts_with(name, "mcp_"); /* what Anthropic's servers did */
    if (!type.value && field_is(text, json_type_string))
        add_text(content, field_text(text));
    else if (field_require(part, json_type_object) && field_require(type, json_type_string) &&
             !is_hosted)
        field_unsupported(type, "is '%.64s', which is not supported here", name.data);
}

void content_read_part(ChatContent *content, Field part) {
    const PartType *type = type_of(part.value);
    if (!part.value || field_is(part, json_type_string)) {
        add_text(content, field_text(part));
    } else if (!type) {
        read_unlisted(content, part);
    } else if (type->kind == PART_TEXT) {
        add_text(content, field_allow_text(part, type->detail));
    } else if (type->kind == PART_THOUGHT) {
        content_add_thought(content, part.value);
    } else if (type->detail == an_image) {
        content_read_image(content, part);
    } else if (type->kind == PART_MEDIUM) {
        omit(content, type->detail, part);
    } else if (type->kind == PART_DOCUMENT) {
        read_document(content, part, type->detail);
    } else if (type->kind == PART_SEARCH_RESULT) {
        add_line(content, part, "title");
        add_line(content, part, "source");
        content_read(content, field_member(part, "content"));
        buffer_add_byte(&content->text, '\n');
    } else if (type->kind == PART_TOOL_REFERENCE) {
        const char *name = json_text(part.value, "tool_name", json_text(part.value, "name", ""));
        conversation_reveal_tool(content->conversation, name, &content->text);
    } else if (type->kind == PART_SUMMARY) {
        add_line(content, part, "content");
    }
}

/* A tool's result may be data of its own whose objects have a "type" too, such as the listing
 * [{"type": "file", "name": "a.c"}]. So there an object is a part only if it has a part's shape. */

/* Whether nothing would be lost with all but its text. */
static bool is_only_text(json_object *part) {
    static const char *const keys[] = {
        "type",      "text",        "cache_control", "prompt_cache_breakpoint",
        "citations", "annotations", "logprobs",      "_meta"};
    int known = 0;
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        known += json_object_object_get_ex(part, keys[i], NULL);
    return json_typed(part, "text", json_type_string) && known == json_object_object_length(part);
}

/* In the manner of Anthropic, OpenAI, MCP or LangChain, or as a data URL under its type's name. */
static bool holds_medium(json_object *part, const char *type) {
    json_object *source = json_member(part, "source"), *inner = json_member(part, type);
    return (json_member(source, "type") &&
            (json_member(source, "data") || json_member(source, "url") ||
             json_member(source, "file_id") || json_member(source, "content"))) ||
           json_member(inner, "file_data") || json_member(inner, "file_id") ||
           (json_member(part, "data") &&
            (json_member(part, "mimeType") || json_member(part, "mime_type"))) ||
           json_member(part, "base64") || span_starts_with(span_of_json(inner), "data:");
}

static bool is_part(json_object *item) {
    const PartType *type = type_of(item);
    if (!type)
        return false;
    if (type->kind == PART_TEXT)
        return is_only_text(item);
    if (type->kind == PART_THOUGHT)
        return false;
    if (type->kind == PART_SEARCH_RESULT)
        return json_count(json_member(item, "content"));
    if (strchr(type->type, '_')) /* such a name is the APIs' own, unlike "file" */
        return true;
    return (type->kind == PART_MEDIUM || type->kind == PART_DOCUMENT) &&
           holds_medium(item, type->type);
}

/* A list that has a medium is read item by item even so, to keep its bytes out of the prompt. */
static bool is_data(json_object *value) {
    if (!json_object_is_type(value, json_type_array))
        return !is_part(value);
    bool any_data = false;
    for (size_t i = 0; i < json_count(value); i++) {
        json_object *item = json_object_array_get_idx(value, i);
        if (!is_part(item))
            any_data = true;
        else if (type_of(item)->kind != PART_TEXT)
            return false;
    }
    return any_data;
}

void content_read(ChatContent *content, Field field) {
    bool is_result = content->role == CHAT_TOOL;
    bool is_text = !field.value || field_is(field, json_type_string);
    if (is_result && !is_text && is_data(field.value))
        text_add(&content->text, compact_json(field.value));
    else if (is_text || field_is(field, json_type_object))
        content_read_part(content, field);
    else if (!field_is(field, json_type_array))
        field_invalid(field, "must be a string or an array of parts");
    else
        for (Field part = {0}; field_next(field, &part);)
            if (is_result && !is_part(part.value))
                text_add(&content->text, compact_json(part.value));
            else
                content_read_part(content, part);
}
