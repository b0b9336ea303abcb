#include "history.h"

#include "base/memory.h"

static bool starts_with(Span text, const char *start) {
    return text.length >= strlen(start) && memcmp(text.data, start, strlen(start)) == 0;
}

static bool ends_with(Span text, const char *end) {
    size_t length = strlen(end);
    return text.length >= length && memcmp(text.data + text.length - length, end, length) == 0;
}

/* Tools */

/* A tool with a type of its own is run or described by Anthropic's servers, and is skipped. */
static bool add_tool(Translation *translation, const Field *tool, bool deferred) {
    Span type;
    if (!field_require(tool, json_type_object) || !field_allow_text(tool, "type", &type))
        return false;
    if (type.length && !span_equals(type, "custom"))
        return true;
    ToolOutline outline = {.parameters = json_member(tool->value, "input_schema"),
                           .parameters_key = "input_schema",
                           .deferred = deferred};
    if (!field_require_text(tool, "name", &outline.name) ||
        !field_allow_text(tool, "description", &outline.description))
        return false;
    translation_add_tool(translation, tool, &outline);
    return true;
}

static bool add_tools(Translation *translation) {
    Field tools = field_member(translation->body, "tools");
    /* A client that counts on the server's search can't load a deferred tool itself. */
    bool may_defer = true;
    for (size_t i = 0; i < json_count(tools.value); i++) {
        const char *type = json_text(json_object_array_get_idx(tools.value, i), "type", "");
        may_defer &= !starts_with(span_of_text(type), "tool_search_tool");
    }
    for (size_t i = 0; i < json_count(tools.value); i++) {
        Field tool = field_item(&tools, i);
        if (!add_tool(translation, &tool,
                      may_defer && json_flag(tool.value, "defer_loading", false)))
            return false;
    }
    return field_allow(&tools, json_type_array);
}

/* Blocks that become text */

static bool add_content(Translation *translation, const Field *content, Buffer *text);

/* The traces of what Anthropic's servers did. */
static bool is_hosted(Span type) {
    return ends_with(type, "_tool_use") || ends_with(type, "_tool_result") ||
           starts_with(type, "mcp_") || span_equals(type, "redacted_thinking") ||
           span_equals(type, "fallback");
}

static void add_heading(const Field *block, const char *key, Buffer *text) {
    const char *heading = json_text(block->value, key, "");
    if (*heading)
        buffer_printf(text, "%s\n", heading);
}

static bool add_document(Translation *translation, const Field *block, Buffer *text) {
    Field source = field_member(block, "source"), type = field_member(&source, "type");
    Field content = field_member(&source, "content");
    add_heading(block, "title", text);
    add_heading(block, "context", text);
    bool ok = true;
    if (field_equals(&type, "text"))
        ok = field_append_text(&source, "data", text);
    else if (field_equals(&type, "content"))
        ok = add_content(translation, &content, text);
    else
        buffer_add_text(text, "[document omitted]");
    buffer_add_byte(text, '\n');
    return ok;
}

static bool add_search_result(Translation *translation, const Field *block, Buffer *text) {
    Field content = field_member(block, "content");
    add_heading(block, "title", text);
    add_heading(block, "source", text);
    bool ok = add_content(translation, &content, text);
    buffer_add_byte(text, '\n');
    return ok;
}

static bool add_tool_change(Translation *translation, const Field *block, bool added,
                            Buffer *text) {
    Field tool = field_member(block, "tool"), definition = field_member(&tool, "definition");
    if (definition.value && !add_tool(translation, &definition, true))
        return false;
    const char *name = json_text(definition.value ? definition.value : tool.value, "name", "");
    if (!json_object_object_get_ex(translation->unlisted, name, NULL))
        return true; /* a hosted one */
    if (added)
        translation_reveal_tool(translation, name, text);
    else
        buffer_printf(text, "The function %s is no longer available.\n", name);
    return true;
}

static bool add_block(Translation *translation, const Field *block, Buffer *text) {
    Span type;
    if (!field_require(block, json_type_object) || !field_require_text(block, "type", &type))
        return false;
    if (span_equals(type, "text"))
        return field_append_text(block, "text", text);
    if (span_equals(type, "document"))
        return add_document(translation, block, text);
    if (span_equals(type, "search_result"))
        return add_search_result(translation, block, text);
    if (span_equals(type, "tool_addition") || span_equals(type, "tool_removal"))
        return add_tool_change(translation, block, span_equals(type, "tool_addition"), text);

    Field field = field_member(block, "type");
    if (span_equals(type, "tool_reference"))
        translation_reveal_tool(translation, json_text(block->value, "tool_name", ""), text);
    else if (span_equals(type, "compaction"))
        add_heading(block, "content", text);
    else if (span_equals(type, "image"))
        buffer_add_text(text, "[image omitted]");
    else if (span_equals(type, "container_upload"))
        buffer_add_text(text, "[file omitted]");
    else if (span_equals(type, "browser_state"))
        buffer_add_text(text, "[browser state omitted]");
    else if (!is_hosted(type))
        return field_unsupported(&field, "is '%.64s', which is not supported here", type.data);
    return true;
}

static bool check_content(const Field *content) {
    return !content->value || field_is(content, json_type_string) ||
           field_is(content, json_type_array) ||
           field_invalid(content, "must be a string or an array of blocks");
}

static bool add_content(Translation *translation, const Field *content, Buffer *text) {
    text_add(text, field_text(content));
    for (size_t i = 0; i < json_count(content->value); i++) {
        Field block = field_item(content, i);
        if (!add_block(translation, &block, text))
            return false;
    }
    return check_content(content);
}

/* Messages */

/* Claude Code opens its system prompt with a line that changes from one request to the next. */
static void drop_billing_line(Buffer *text) {
    if (starts_with(span_of(text), "x-anthropic-billing-header:"))
        buffer_drop_front(text, MIN(strcspn(text->data, "\n") + 1, text->length));
}

static bool add_system(Translation *translation, const Field *content) {
    Buffer text = {0};
    text_add(&text, field_text(content));
    drop_billing_line(&text);
    bool ok = check_content(content);
    for (size_t i = 0; ok && i < json_count(content->value); i++) {
        Field block = field_item(content, i);
        ok = add_block(translation, &block, &text);
        if (i == 0) /* the block may end without a newline */
            drop_billing_line(&text);
    }
    if (text.length)
        translation_add_message(translation, "system", span_of(&text));
    buffer_free(&text);
    return ok;
}

static bool add_result(Translation *translation, const Field *block) {
    Field content = field_member(block, "content");
    Buffer text = {0};
    if (json_flag(block->value, "is_error", false))
        buffer_add_text(&text, "[error] ");
    Span id;
    bool ok =
        field_allow_text(block, "tool_use_id", &id) && add_content(translation, &content, &text);
    translation_add_result(translation, id, span_of(&text));
    buffer_free(&text);
    return ok;
}

static bool add_user(Translation *translation, const Field *content) {
    Buffer text = {0};
    text_add(&text, field_text(content));
    bool ok = true, has_results = false;
    for (size_t i = 0; ok && i < json_count(content->value); i++) {
        Field block = field_item(content, i), type = field_member(&block, "type");
        Span words = span_of_text(json_text(block.value, "text", ""));
        if (field_equals(&type, "tool_result")) {
            ok = add_result(translation, &block);
            has_results = true;
        } else if (text.length || !starts_with(words, "<system-reminder>") ||
                   !translation_add_aside(translation, words)) {
            ok = add_block(translation, &block, &text);
        }
    }
    if (text.length || !has_results)
        translation_add_message(translation, "user", span_of(&text));
    buffer_free(&text);
    return ok;
}

static bool add_call(Translation *translation, const Field *block) {
    Field input = field_member(block, "input");
    Span id, name;
    if (!field_allow_text(block, "id", &id) || !field_require_text(block, "name", &name) ||
        !(field_is(&input, json_type_string) || field_allow(&input, json_type_object)))
        return false;
    translation_add_call(translation, id, name, json_object_get(input.value));
    return true;
}

static bool add_assistant(Translation *translation, const Field *content) {
    Buffer text = {0};
    text_add(&text, field_text(content));
    bool ok = true;
    for (size_t i = 0; ok && i < json_count(content->value); i++) {
        Field block = field_item(content, i), type = field_member(&block, "type");
        if (field_equals(&type, "thinking")) {
            Span thinking;
            ok = field_allow_text(&block, "thinking", &thinking);
            translation_add_reasoning(translation, thinking);
        } else {
            ok = field_equals(&type, "tool_use") ? add_call(translation, &block)
                                                 : add_block(translation, &block, &text);
        }
    }
    translation_add_text(translation, span_of(&text));
    buffer_free(&text);
    return ok;
}

static bool add_message(Translation *translation, const Field *message) {
    Field role = field_member(message, "role"), content = field_member(message, "content");
    if (!field_require(message, json_type_object) || !check_content(&content))
        return false;
    if (field_equals(&role, "user"))
        return add_user(translation, &content);
    if (field_equals(&role, "assistant"))
        return add_assistant(translation, &content);
    if (field_equals(&role, "system"))
        return add_system(translation, &content);
    return field_invalid(&role, "must be user, assistant or system");
}

bool anthropic_translate_history(Translation *translation) {
    Field system = field_member(translation->body, "system");
    Field messages = field_member(translation->body, "messages");
    if (!add_tools(translation) || !add_system(translation, &system) ||
        !field_require(&messages, json_type_array))
        return false;
    for (size_t i = 0; i < json_count(messages.value); i++) {
        Field message = field_item(&messages, i);
        if (!add_message(translation, &message))
            return false;
    }
    return json_count(messages.value) || field_invalid(&messages, "must not be empty");
}
