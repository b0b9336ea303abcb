/* OpenAI's Responses: its requests.
 *
 * The model knows only functions, in one flat list. Each other kind of tool that the client runs
 * becomes one:
 *
 *   in a namespace   a function named "namespace.name"
 *   custom           a function with one string parameter, "input"
 *   tool_search      a function of that name
 *
 * A toolbox maps the functions' names back to {"type", "name", "namespace"}. */
#include "responses.h"

#include <stdio.h>

#include "base/random.h"

#define SEARCH_FUNCTION "tool_search"

/* Tools */

enum { MAX_NAMESPACE_BYTES = 128 }; /* it is repeated for each of its tools */

typedef struct {
    Reading *reading;
    Buffer *revealed;
    bool may_defer;
    Span space;    /* the namespace's name, or empty */
    Span preamble; /* its description, which goes to its first tool */
} ToolScope;

/* The model is shown a custom tool's grammar, but is not held to it. */
static json_object *custom_parameters(Field tool) {
    json_object *schema = json_tokener_parse(
        "{\"type\":\"object\",\"properties\":{\"" CUSTOM_PARAMETER "\":{\"type\":\"string\"}},"
        "\"required\":[\"" CUSTOM_PARAMETER "\"],\"additionalProperties\":false}");
    json_object *format = json_member(tool.value, "format");
    const char *grammar = json_text(format, "definition", NULL);
    AUTO(buffer_free) Buffer description = {0};
    buffer_add_text(&description, "The tool's whole input, as raw text.");
    if (grammar)
        buffer_printf(&description, " It must match this %s grammar:\n%s",
                      json_text(format, "syntax", "lark"), grammar);
    json_put_text(json_member(json_member(schema, "properties"), CUSTOM_PARAMETER), "description",
                  description.data);
    return schema;
}

static void remember(const ToolScope *scope, const char *function, const char *type, Span name) {
    ResponsesState *state = scope->reading->response->state;
    if (json_member(state->toolbox, function))
        return;
    json_object *entry = json_put_object(state->toolbox, function);
    json_put_text(entry, "type", type);
    json_put_text(entry, "name", name.data);
    json_put_text(entry, "namespace", scope->space.length ? scope->space.data : NULL);
}

static void add_function(ToolScope *scope, Field tool, Span type) {
    Conversation *conversation = scope->reading->conversation;
    AUTO(buffer_free) Buffer function = {0}, description = {0};
    text_add_paragraph(&description, scope->preamble);
    text_add_paragraph(&description, field_allow_text(tool, "description"));
    scope->preamble.length = 0;
    Span name = span_equals(type, SEARCH_FUNCTION) ? type : field_require_text(tool, "name");
    tool_add_name(scope->space, name, &function);
    ToolOutline outline = {.name = span_of(&function),
                           .description = span_of(&description),
                           .parameters = field_member(tool, "parameters"),
                           .deferred =
                               scope->revealed ||
                               (scope->may_defer && json_flag(tool.value, "defer_loading", false))};
    AUTO_PUT json_object *made = span_equals(type, "custom") ? custom_parameters(tool) : NULL;
    if (made)
        outline.parameters.value = made;
    conversation_add_tool(conversation, tool, &outline);
    remember(scope, function.data, type.data, name);
    if (scope->revealed)
        conversation_reveal_tool(conversation, function.data, scope->revealed);
}

/* Whether it is of this type, and the client runs it. */
static bool is_clients(Field item, const char *type) {
    return json_says(item.value, "type", type) && json_says(item.value, "execution", "client");
}

/* Any other type is run or described by OpenAI's servers, and is skipped. */
static void add_list(ToolScope scope, Field holder) {
    Field tools = field_typed(holder, "tools", json_type_array);
    for (Field tool = {0}; field_next(tools, &tool);) {
        field_require(tool, json_type_object);
        Span type = field_require_text(tool, "type");
        if (span_equals(type, "namespace")) {
            ToolScope inner = scope;
            inner.space = field_require_text(tool, "name");
            inner.preamble = field_allow_text(tool, "description");
            if (inner.space.length > MAX_NAMESPACE_BYTES)
                field_invalid(field_member(tool, "name"), "may be at most %d bytes long",
                              MAX_NAMESPACE_BYTES);
            add_list(inner, tool);
        } else if (span_equals(type, "function") || span_equals(type, "custom") ||
                   is_clients(tool, "tool_search")) {
            add_function(&scope, tool, type);
        }
    }
}

/* Those of the body or of an item. With `revealed`, they are loaded at this point of the history,
 * and their definitions are appended to it. */
static void add_tools(Reading *reading, Field holder, Buffer *revealed) {
    ToolScope scope = {reading, revealed, false, span_of_text(""), span_of_text("")};
    /* Without a search of the client's own, nothing would ever load a deferred tool. */
    for (Field tool = {0}; field_next(field_member(holder, "tools"), &tool);)
        scope.may_defer |= is_clients(tool, "tool_search");
    add_list(scope, holder);
}

/* Items of the input */

static void add_message(ChatContent *content, Field item) {
    Field role = field_member(item, "role");
    if (!chat_role_of(role, &content->role) || content->role == CHAT_TOOL)
        field_invalid(role, "must be system, developer, user or assistant");
    content_read(content, field_member(item, "content"));
    if (content->role == CHAT_ASSISTANT)
        content_add_to_turn(content);
    else
        content_add_message(content);
}

static void add_call(Conversation *conversation, Field item, Span id, Span name) {
    Field arguments = field_member(item, "arguments");
    conversation_add_call(conversation, id, name, arguments.value);
    if (!field_is(arguments, json_type_object))
        field_allow(arguments, json_type_string);
}

/* The items that are about tools. `content` is empty, and a tool's. */
static void add_tool_item(Reading *reading, Field item, Span type, Span id, ChatContent *content) {
    Conversation *conversation = reading->conversation;
    Buffer *text = &content->text;
    if (span_equals(type, "function_call")) {
        tool_read_name(item, text);
        add_call(conversation, item, id, span_of(text));
    } else if (span_equals(type, "custom_tool_call")) {
        tool_read_name(item, text);
        conversation_add_custom_call(conversation, id, span_of(text),
                                     field_typed(item, "input", json_type_string).value);
    } else if (span_equals(type, "function_call_output") ||
               span_equals(type, "custom_tool_call_output")) {
        content_read(content, field_member(item, "output"));
        content_add_message(content)->call_id = id;
    } else if (is_clients(item, "tool_search_call")) {
        add_call(conversation, item, id, span_of_text(SEARCH_FUNCTION));
    } else if (is_clients(item, "tool_search_output")) {
        add_tools(reading, item, text);
        buffer_add_text(text, text->length ? "" : "No tool was found.");
        content_add_message(content)->call_id = id;
    } else if (span_equals(type, "additional_tools")) {
        add_tools(reading, item, json_count(conversation->listed) ? text : NULL);
        if (text->length)
            conversation_add(conversation, CHAT_DEVELOPER, span_of(text));
    }
}

static bool is_reference(json_object *item) {
    return *json_text(item, "type", "") ? json_says(item, "type", "item_reference")
                                        : json_member(item, "id") && !json_member(item, "role");
}

/* An item that is not named here, such as a hosted tool's call, is skipped. */
static void add_item(Reading *reading, Field item) {
    field_require(item, json_type_object);
    Span type = field_allow_text(item, "type");
    Span id = field_allow_text(item, "call_id");
    if (!type.length)
        type = span_of_text("message");
    ChatContent content = {.conversation = reading->conversation, .role = CHAT_TOOL};
    if (span_equals(type, "message")) {
        add_message(&content, item);
    } else if (span_equals(type, "agent_message")) { /* from another of Codex's agents */
        content.role = CHAT_USER;
        content_read(&content, field_member(item, "content"));
        content_add_message(&content);
    } else if (span_equals(type, "reasoning")) { /* some clients send back only the summary */
        content_add_thought(&content, item.value);
        content_add_to_turn(&content);
    } else if (span_equals(type, "configuration_update")) {
        if (json_member(item.value, "tools"))
            field_unsupported(field_member(item, "tools"),
                              "is not supported: change the request's 'tools', or send an "
                              "additional_tools item");
        settings_update(reading, item);
    } else if (span_equals(type, "compaction")) { /* a summary that only OpenAI can decrypt */
        conversation_add(reading->conversation, CHAT_USER,
                         span_of_text("[earlier history omitted]"));
    } else if (span_equals(type, "compaction_trigger")) {
        field_unsupported(item, "is a compaction_trigger, but this server does not compact");
    } else {
        add_tool_item(reading, item, type, id, &content);
    }
    content_free(&content);
}

/* Stored state */

/* Puts each stored item in the place of its reference. */
static void resolve_references(StoreView store, Field input) {
    enum { MAX_REFERENCED_BYTES = 8 << 20 };
    size_t bytes = 0, index = 0;
    for (Field item = {0}; field_next(input, &item); index++) {
        if (!is_reference(item.value))
            continue;
        AUTO(buffer_free) Buffer text = {0};
        json_object *stored;
        Error error;
        if (!response_store_write_item(store, field_require_text(item, "id"), &text))
            field_fail(item, FAULT_MISSING, "refers to an item that is not found: " NOT_STORED);
        else if ((bytes += text.length) > MAX_REFERENCED_BYTES)
            field_fail(input, FAULT_TOO_LARGE, "may refer to at most %d MiB of items",
                       MAX_REFERENCED_BYTES >> 20);
        else if (!json_parse(text.data, text.length, &stored, &error))
            field_invalid(item, "refers to an item that is %s", error.text);
        else
            json_object_array_put_idx(input.value, index, stored);
    }
}

/* Adds the items of the conversation so far, and gives their array, from which it borrows. */
static json_object *add_history(Reading *reading, Field id, const StoredResponse *previous) {
    enum { MAX_HISTORY_VALUES = 1000000 };
    AUTO(buffer_free) Buffer text = {0};
    json_printf(&text, "[");
    response_store_write_history(previous, &text);
    json_printf(&text, "]");
    Field history = id;
    history.value = NULL;
    size_t left = MAX_HISTORY_VALUES;
    if (text.length > MAX_HISTORY_BYTES ||
        !json_parse_within(text.data, text.length, &left, &history.value, &(Error){0}))
        field_fail(id, FAULT_TOO_LARGE,
                   "names a conversation of more than %d MiB or %d JSON values; begin another",
                   MAX_HISTORY_BYTES >> 20, MAX_HISTORY_VALUES);
    for (Field item = {0}; field_next(history, &item);)
        add_item(reading, item);
    return history.value;
}

static StoredResponse *hold_previous(StoreView store, Field id) {
    if (field_is_empty(id) || !field_require(id, json_type_string) || !field_ok(id))
        return NULL;
    StoredResponse *previous = response_store_hold(store, field_text(id));
    if (!previous) {
        field_invalid(id, "names a response that is not found: " NOT_STORED
                          ". Send the whole history instead");
        id.fault->code = "previous_response_not_found";
    }
    return previous;
}

/* Takes over the hold on `previous`. */
static void begin_storing(const Reading *reading, Field input, StoredResponse *previous) {
    Response *response = reading->response;
    ResponsesState *state = response->state;
    bool wanted = field_flag(field_member(reading->body, "store"), true);
    int length = snprintf(state->id, sizeof state->id, "resp_" ID_FORMAT, response->id);
    if (!wanted || !response->store.store || reading->request->encode_only || !field_ok(input)) {
        response_store_release(previous);
        return;
    }
    AUTO(buffer_free) Buffer inputs = {0};
    if (field_is(input, json_type_string))
        json_printf(&inputs, "{'role':'user','content':%s},", compact_json(input.value).data);
    for (Field item = {0}; field_next(input, &item);)
        json_printf(&inputs, "%s,", compact_json(item.value).data);
    state->stored = response_store_begin(response->store, previous, span_of(&inputs));
    response->secret = random_entropy();
    snprintf(state->id + length, sizeof state->id - (size_t)length, ID_FORMAT, response->secret);
}

/* The body */

static void write_settings(Field body, const Request *request, ResponsesState *state) {
    Buffer *out = &state->settings;
    static const struct {
        const char *key, *fallback;
    } repeated[] = {
        {"instructions", "null"},
        {"max_output_tokens", "null"},
        {"metadata", "{}"},
        {"parallel_tool_calls", "true"},
        {"reasoning", "null"},
        {"text", "{\"format\":{\"type\":\"text\"}}"},
        {"tool_choice", "\"auto\""},
        {"tools", "[]"},
        {"truncation", "\"disabled\""},
        {"previous_response_id", "null"},
    };
    for (size_t i = 0; i < COUNT_OF(repeated); i++) {
        json_object *value = json_member(body.value, repeated[i].key);
        json_printf(out, "'%s':%s,", repeated[i].key,
                    value ? compact_json(value).data : repeated[i].fallback);
    }
    json_printf(out, "'temperature':%.6g,'top_p':%.6g,'store':%s", request->sampling.temperature,
                request->sampling.top_p, state->stored ? "true" : "false");
}

void responses_read(Reading *reading) {
    ResponsesState *state = reading->response->state = xcalloc(1, sizeof *state);
    state->toolbox = json_object_new_object();
    Conversation *conversation = reading->conversation;
    Field body = reading->body, input = field_member(body, "input");
    settings_find(reading, ENDPOINT_RESPONSES);
    for (Field item = {0}; field_next(field_member(body, "include"), &item);)
        if (field_equals(item, "message.output_text.logprobs"))
            field_unsupported(item, "is not supported: use /v1/chat/completions");
    add_tools(reading, body, NULL);
    Span instructions = without_billing_line(field_allow_text(body, "instructions"));
    if (instructions.length)
        conversation_add(conversation, CHAT_SYSTEM, instructions);
    Field id = field_member(body, "previous_response_id");
    StoredResponse *previous = hold_previous(reading->response->store, id);
    AUTO_PUT json_object *history = previous ? add_history(reading, id, previous) : NULL;
    resolve_references(reading->response->store, input);
    for (Field item = {0}; field_next(input, &item);)
        add_item(reading, item);
    bool may_be_empty = history && (!input.value || field_is(input, json_type_array));
    if (field_is(input, json_type_string))
        conversation_add(conversation, CHAT_USER, field_text(input));
    else if ((!json_count(input.value) && !may_be_empty) || !conversation->count)
        field_invalid(input, "must be a string or an array with some messages");
    Field truncation = field_member(body, "truncation");
    conversation->may_be_cut = field_equals(truncation, "auto");
    if (truncation.value && !conversation->may_be_cut && !field_equals(truncation, "disabled"))
        field_invalid(truncation, "must be 'auto' or 'disabled'");
    chat_read(reading);
    begin_storing(reading, input, previous);
    write_settings(body, reading->request, state);
}

void responses_read_count(Reading *reading) {
    reading->request->encode_only = true;
    responses_read(reading);
}
