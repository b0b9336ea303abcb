/* OpenAI's Responses: its requests, and then its responses.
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

/* A Response's state. */
typedef struct {
    char id[40];
    StoredResponse *stored; /* NULL unless it is to be */
    json_object *toolbox;
    Buffer settings; /* the members that repeat the request */
    int events;      /* sent so far */

    /* Of a custom tool's call that is being streamed. */
    InputCursor cursor;
    size_t input_sent;
} ResponsesState;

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

/* A custom tool's input */

enum { MAX_OPENING_BYTES = 64 };

/* The offset of the input's first byte, or 0 if the arguments don't open with it, or not yet. */
static size_t find_input(Span arguments) {
    const char *expected = "{\"" CUSTOM_PARAMETER "\":\"";
    size_t at = 0;
    for (; *expected && at < arguments.length && at < MAX_OPENING_BYTES; at++) {
        if (arguments.data[at] == *expected)
            expected++;
        else if (!is_blank(arguments.data[at]))
            break;
    }
    return *expected ? 0 : at;
}

/* The length of the byte or the escape at `at`, with both halves of a surrogate pair. It may reach
 * past the end. */
static size_t unit_length(Span text, size_t at) {
    const char *unit = text.data + at;
    size_t left = text.length - at;
    if (unit[0] != '\\')
        return 1;
    if (left < 2 || unit[1] != 'u')
        return 2;
    bool high = left >= 6 && strchr("dD", unit[2]) && strchr("89abAB", unit[3]);
    return high && strncmp(unit + 6, "\\u", left < 8 ? left - 6 : 2) == 0 ? 12 : 6;
}

void custom_input_advance(InputCursor *cursor, Span arguments, Buffer *input) {
    if (!cursor->read)
        cursor->read = find_input(arguments);
    if (!cursor->read || cursor->stopped)
        return;
    size_t end = cursor->read;
    while (end < arguments.length && arguments.data[end] != '"' &&
           end + unit_length(arguments, end) <= arguments.length)
        end += unit_length(arguments, end);

    AUTO(buffer_free) Buffer quoted = {0};
    buffer_printf(&quoted, "\"%.*s\"", (int)(end - cursor->read), arguments.data + cursor->read);
    AUTO_PUT json_object *string = NULL;
    cursor->stopped = !json_parse(quoted.data, quoted.length, &string, &(Error){0});
    text_add(input, span_of_json(string));
    cursor->read = end;
}

void custom_input_of(Span arguments, Buffer *input) {
    AUTO_PUT json_object *object = NULL;
    json_parse(arguments.data, arguments.length, &object, &(Error){0});
    json_object *value = json_member(object, CUSTOM_PARAMETER);
    /* Models sometimes name the one parameter after what it holds. */
    if (object && json_object_object_length(object) == 1)
        value = lh_entry_v(json_object_get_object(object)->head);
    /* Anything else goes as it is, for the tool to complain of. */
    text_add(input, json_object_is_type(value, json_type_string) ? span_of_json(value) : arguments);
}

/* Items */

typedef enum { ITEM_REASONING, ITEM_MESSAGE, ITEM_FUNCTION, ITEM_CUSTOM, ITEM_SEARCH } ItemKind;

static const struct {
    const char *type, *id_prefix;
    const char *subject; /* of its ".delta" and ".done" events */
    const char *key;     /* of its text */
} items[] = {
    [ITEM_REASONING] = {"reasoning", "rs_", "reasoning_text", "text"},
    [ITEM_MESSAGE] = {"message", "msg_", "output_text", "text"},
    [ITEM_FUNCTION] = {"function_call", "fc_", "function_call_arguments", "arguments"},
    [ITEM_CUSTOM] = {"custom_tool_call", "ctc_", "custom_tool_call_input", "input"},
    [ITEM_SEARCH] = {"tool_search_call", "tsc_", NULL, "arguments"},
};

static json_object *tool_of(const Response *response, const ReplyBlock *call) {
    const ResponsesState *state = response->state;
    return json_member(state->toolbox, buffer_text(&call->name));
}

static ItemKind kind_of(const Response *response, const ReplyBlock *block) {
    if (block->kind != BLOCK_CALL)
        return block->kind == BLOCK_TEXT ? ITEM_MESSAGE : ITEM_REASONING;
    json_object *tool = tool_of(response, block);
    return json_says(tool, "type", "custom")        ? ITEM_CUSTOM
           : json_says(tool, "type", "tool_search") ? ITEM_SEARCH
                                                    : ITEM_FUNCTION;
}

/* The member that holds a block's text. An unfinished function's arguments are not valid JSON, but
 * half of a custom tool's input would look whole, so it has none. */
static void write_value(ItemKind kind, const ReplyBlock *block, Buffer *out) {
    if (kind == ITEM_SEARCH) {
        size_t start = out->length;
        json_printf(out, "'%s':%s,", items[kind].key, block->ended ? block->text.data : "{}");
        for (char *byte = out->data + start; *byte; byte++) /* an event is one line */
            *byte = is_blank(*byte) ? ' ' : *byte;
        return;
    }
    AUTO(buffer_free) Buffer input = {0};
    if (kind == ITEM_CUSTOM && block->ended)
        custom_input_of(span_of(&block->text), &input);
    Span text = span_of(kind == ITEM_CUSTOM ? &input : &block->text);
    json_printf(out, "'%s':'%.*s',", items[kind].key, BYTES_OF(text));
}

static void write_part(ItemKind kind, const ReplyBlock *block, Buffer *out) {
    json_printf(out, "{'type':'%s',", items[kind].subject);
    write_value(kind, block, out);
    json_printf(out, kind == ITEM_MESSAGE ? "'annotations':[],'logprobs':[]}" : "}");
}

static void write_callee(const Response *response, ItemKind kind, const ReplyBlock *call,
                         Buffer *out) {
    json_object *tool = tool_of(response, call);
    if (kind == ITEM_SEARCH)
        json_printf(out, "'execution':'client',");
    else
        json_printf(out, "'name':'%s',", json_text(tool, "name", buffer_text(&call->name)));
    if (json_member(tool, "namespace"))
        json_printf(out, "'namespace':'%s',", json_text(tool, "namespace", ""));
}

/* `adding`: as a stream begins it. */
static void write_item(const ReplyEvent *event, const ReplyBlock *block, bool adding, Buffer *out) {
    ItemKind kind = kind_of(event->response, block);
    bool cut = event->choice->finish == FINISH_LENGTH && block->index + 1 == event->choice->count &&
               block->kind != BLOCK_CALL;
    const char *status = adding ? "in_progress" : block->ended && !cut ? "completed" : "incomplete";
    json_printf(out, "{'type':'%s','status':'%s','id':'%s" ID_FORMAT "',", items[kind].type, status,
                items[kind].id_prefix, block->id);
    if (block->kind == BLOCK_CALL) {
        json_printf(out, "'call_id':'call_" ID_FORMAT "',", block->id);
        write_callee(event->response, kind, block, out);
        write_value(kind, block, out);
    } else {
        json_printf(out, kind == ITEM_MESSAGE ? "'role':'assistant','content':["
                                              : "'summary':[],'content':[");
        if (!adding)
            write_part(kind, block, out);
        json_printf(out, "]");
    }
    json_printf(out, "},");
}

/* The response */

#define ERROR_MEMBERS "'code':'server_error','message':'%s'"

static void open_output(const Response *response, const char *status, Buffer *out) {
    const ResponsesState *state = response->state;
    json_printf(out,
                "{'id':'%s','object':'response','created_at':%ld,'status':'%s',"
                "'model':'%s','output':[",
                state->id, (long)response->created, status, response->model);
}

static const char *status_at(const Event *event) {
    return event->kind == EVENT_ACCEPTED    ? "in_progress"
           : event->kind == EVENT_FAILED    ? "failed"
           : event->finish == FINISH_LENGTH ? "incomplete"
                                            : "completed";
}

static void write_usage(const Usage *usage, Buffer *out) {
    json_printf(out,
                "'error':null,'usage':{'input_tokens':%d,'input_tokens_details':"
                "{'cached_tokens':%d,'cache_write_tokens':0,",
                usage->prompt_tokens, usage->cached_tokens);
    if (usage->image_tokens)
        json_printf(out, "'image_tokens':%d", usage->image_tokens);
    json_printf(out,
                "},'output_tokens':%d,'output_tokens_details':{'reasoning_tokens':%d},"
                "'total_tokens':%d}",
                usage->reply_tokens, usage->reasoning_tokens,
                usage->prompt_tokens + usage->reply_tokens);
}

static void store_response(const ReplyEvent *event, Span body) {
    const ResponsesState *state = event->response->state;
    for (int i = 0; i < event->choice->count; i++) {
        const ReplyBlock *block = &event->choice->blocks[i];
        AUTO_FREE char *id =
            xasprintf("%s" ID_FORMAT, items[kind_of(event->response, block)].id_prefix, block->id);
        AUTO(buffer_free) Buffer item = {0};
        write_item(event, block, false, &item);
        response_store_add_output(state->stored, id, span_of(&item));
    }
    response_store_publish(state->stored, state->id, body);
}

/* As a stream begins, finishes or fails, or whole. One that has finished is stored. */
static void write_response(const ReplyEvent *event, Buffer *out) {
    const ResponsesState *state = event->response->state;
    const Event *cause = event->cause;
    const Usage *usage = cause->usage;
    size_t start = out->length;
    open_output(event->response, status_at(cause), out);
    for (int i = 0; i < event->choice->count; i++)
        write_item(event, &event->choice->blocks[i], false, out);
    json_printf(out, event->choice->finish == FINISH_LENGTH
                         ? "],'incomplete_details':{'reason':'max_output_tokens'},"
                         : "],'incomplete_details':null,");
    if (cause->kind == EVENT_FAILED)
        json_printf(out, "'error':{" ERROR_MEMBERS "},'usage':null", cause->fault->error.text);
    else if (cause->kind == EVENT_ACCEPTED)
        json_printf(out, "'error':null,'usage':null");
    else
        write_usage(usage, out);
    json_printf(out, ",%s}", state->settings.data);
    if (state->stored && cause->kind == EVENT_FINISHED)
        store_response(event, (Span){out->data + start, out->length - start});
}

static void write_count(const IdList *ids, Buffer *out) {
    json_printf(out, "{'object':'response.input_tokens','input_tokens':%zu}", ids->count);
}

/* A stream's events about its last item */

/* The type is "response.SUBJECT.VERB", or without a subject "response.VERB". */
static void open_event(const ReplyEvent *event, const char *subject, const char *verb,
                       Buffer *out) {
    ResponsesState *state = event->response->state;
    const char *dot = *subject ? "." : "";
    json_printf(out,
                "event: response.%s%s%s\ndata: {'type':'response.%s%s%s','sequence_number':%d,",
                subject, dot, verb, subject, dot, verb, state->events++);
}

/* An event about what the item holds. */
static void open_inner_event(const ReplyEvent *event, ItemKind kind, const char *subject,
                             const char *verb, Buffer *out) {
    open_event(event, subject, verb, out);
    json_printf(out, "'output_index':%d,", event->block->index);
    if (event->block->kind != BLOCK_CALL)
        json_printf(out, "'content_index':0,");
    json_printf(out, "'item_id':'%s" ID_FORMAT "',", items[kind].id_prefix, event->block->id);
    if (subject == items[ITEM_MESSAGE].subject)
        json_printf(out, "'logprobs':[],");
}

static void send_item(const ReplyEvent *event, bool adding, Buffer *out) {
    open_event(event, "output_item", adding ? "added" : "done", out);
    json_printf(out, "'output_index':%d,'item':", event->block->index);
    write_item(event, event->block, adding, out);
    json_printf(out, "}\n\n");
}

static void send_part(const ReplyEvent *event, ItemKind kind, const char *verb, Buffer *out) {
    if (event->block->kind == BLOCK_CALL)
        return;
    open_inner_event(event, kind, "content_part", verb, out);
    json_printf(out, "'part':");
    write_part(kind, event->block, out);
    json_printf(out, "}\n\n");
}

static void send_delta(const ReplyEvent *event, ItemKind kind, Span text, Buffer *out) {
    if (!items[kind].subject || !text.length)
        return;
    open_inner_event(event, kind, items[kind].subject, "delta", out);
    json_printf(out, "'delta':'%.*s'}\n\n", BYTES_OF(text));
}

static void begin_item(const ReplyEvent *event, Buffer *out) {
    ResponsesState *state = event->response->state;
    state->cursor = (InputCursor){0};
    state->input_sent = 0;
    send_item(event, true, out);
    send_part(event, kind_of(event->response, event->block), "added", out);
}

static void grow_item(const ReplyEvent *event, Buffer *out) {
    ResponsesState *state = event->response->state;
    ItemKind kind = kind_of(event->response, event->block);
    AUTO(buffer_free) Buffer input = {0};
    if (kind == ITEM_CUSTOM)
        custom_input_advance(&state->cursor, span_of(&event->block->text), &input);
    state->input_sent += input.length;
    send_delta(event, kind, kind == ITEM_CUSTOM ? span_of(&input) : event->text, out);
}

static void end_item(const ReplyEvent *event, Buffer *out) {
    const ResponsesState *state = event->response->state;
    ItemKind kind = kind_of(event->response, event->block);
    if (kind == ITEM_CUSTOM && !state->input_sent) {
        AUTO(buffer_free) Buffer input = {0};
        custom_input_of(span_of(&event->block->text), &input);
        send_delta(event, kind, span_of(&input), out);
    }
    if (items[kind].subject) {
        open_inner_event(event, kind, items[kind].subject, "done", out);
        if (kind == ITEM_FUNCTION)
            write_callee(event->response, kind, event->block, out);
        write_value(kind, event->block, out);
        json_printf(out, "}\n\n");
    }
    send_part(event, kind, "done", out);
    send_item(event, false, out);
}

/* A stream's events about the response */

static void send_response(const ReplyEvent *event, const char *verb, Buffer *out) {
    open_event(event, "", verb, out);
    json_printf(out, "'response':");
    write_response(event, out);
    json_printf(out, "}\n\n");
}

static void send_status(const ReplyEvent *event, Buffer *out) {
    send_response(event, status_at(event->cause), out);
}

static void begin(const ReplyEvent *event, Buffer *out) {
    send_response(event, "created", out);
    send_status(event, out);
}

/* OpenAI documents the event's members at its top, and its clients look for them in "error". */
static void fail(const ReplyEvent *event, Buffer *out) {
    ResponsesState *state = event->response->state;
    const char *message = event->cause->fault->error.text;
    json_printf(out,
                "event: error\ndata: {'type':'error','sequence_number':%d," ERROR_MEMBERS
                ",'param':null,'error':{'type':'server_error'," ERROR_MEMBERS "}}\n\n",
                state->events++, message, message);
    send_status(event, out);
}

/* Codex's idle timer counts events, and not comments. This one has only the required members. */
static void keep_alive(const ReplyEvent *event, Buffer *out) {
    open_event(event, "", "in_progress", out);
    json_printf(out, "'response':");
    open_output(event->response, "in_progress", out);
    json_printf(out, "],'tools':[],'tool_choice':'auto','parallel_tool_calls':true}}\n\n");
}

static void free_state(const Response *response) {
    ResponsesState *state = response->state;
    response_store_release(state->stored);
    json_object_put(state->toolbox);
    buffer_free(&state->settings);
    free(state);
}

const Dialect responses_dialect = {.write_fault = openai_write_fault,
                                   .write_ids = write_count,
                                   .write_whole = write_response,
                                   .begin = begin,
                                   .begin_block = begin_item,
                                   .grow_block = grow_item,
                                   .end_block = end_item,
                                   .finish = send_status,
                                   .fail = fail,
                                   .keep_alive = keep_alive,
                                   .free_state = free_state};
