/* Anthropic's Messages. */
#include "reading.h"

/* Nothing checks it, but clients drop a thinking block that has none. */
#define SIGNATURE "Y29wcGljZQ=="

/* Reading tools */

/* A tool with a type of its own is run or described by Anthropic's servers, and is skipped. */
static void add_tool(Conversation *conversation, Field tool, bool deferred) {
    field_require(tool, json_type_object);
    Span type = field_allow_text(tool, "type");
    if (type.length && !span_equals(type, "custom"))
        return;
    ToolOutline outline = {.name = field_require_text(tool, "name"),
                           .parameters = field_member(tool, "input_schema"),
                           .deferred = deferred};
    AUTO(buffer_free) Buffer description = {0};
    text_add(&description, field_allow_text(tool, "description"));
    json_object *examples = json_member(tool.value, "input_examples");
    if (json_count(examples)) {
        text_add_paragraph(&description, span_of_text("Examples of its arguments: "));
        text_add(&description, compact_json(examples));
    }
    outline.description = span_of(&description);
    conversation_add_tool(conversation, tool, &outline);
}

static void add_tools(Conversation *conversation, Field tools) {
    /* A client that counts on the server's search can't load a deferred tool itself. */
    bool may_defer = true;
    for (Field tool = {0}; field_next(tools, &tool);)
        may_defer &= !span_starts_with(field_text(field_member(tool, "type")), "tool_search_tool");
    for (Field tool = {0}; field_next(tools, &tool);)
        add_tool(conversation, tool, may_defer && json_flag(tool.value, "defer_loading", false));
}

/* Reading blocks */

static void add_tool_change(ChatContent *content, Field tool, bool added) {
    Conversation *conversation = content->conversation;
    Field definition = field_member(tool, "definition");
    if (definition.value)
        add_tool(conversation, definition, true);
    const char *name = json_text(definition.value ? definition.value : tool.value, "name", "");
    if (!json_member(conversation->functions, name))
        return; /* a hosted one */
    if (added)
        conversation_reveal_tool(conversation, name, &content->text);
    else
        buffer_printf(&content->text, "The function %s is no longer available.\n", name);
}

static void add_call(Conversation *conversation, Field block) {
    Field input = field_member(block, "input");
    Span id = field_allow_text(block, "id");
    conversation_add_call(conversation, id, field_require_text(block, "name"), input.value);
    if (!field_is(input, json_type_string))
        field_allow(input, json_type_object);
}

static void add_result(Conversation *conversation, Field block) {
    AUTO(content_free) ChatContent content = {.conversation = conversation, .role = CHAT_TOOL};
    if (json_flag(block.value, "is_error", false) || json_says(block.value, "status", "failed"))
        buffer_add_text(&content.text, "[error] ");
    else if (json_says(block.value, "status", "running"))
        buffer_add_text(&content.text, "[still running] ");
    content_read(&content, field_member(block, "content"));
    content_add_message(&content)->call_id = field_allow_text(block, "tool_use_id");
}

/* Text that Claude Code sends along with results joins the last of them. As a user's message it
 * would make the template drop the turn's reasoning, and so rewrite the prefix. */
static bool is_reminder(const ChatContent *content, Span text) {
    return content->role == CHAT_USER && conversation_last(content->conversation, CHAT_TOOL) &&
           content_is_empty(content) && span_starts_with(text, "<system-reminder>");
}

static void add_block(ChatContent *content, Field block) {
    Span type = span_of_json(json_member(block.value, "type"));
    Span text = span_of_json(json_member(block.value, "text"));
    if (span_equals(type, "tool_addition") || span_equals(type, "tool_removal")) {
        add_tool_change(content, field_member(block, "tool"), span_equals(type, "tool_addition"));
    } else if (content->role == CHAT_ASSISTANT && span_equals(type, "tool_use")) {
        add_call(content->conversation, block);
    } else if (content->role == CHAT_USER && span_equals(type, "tool_result")) {
        add_result(content->conversation, block);
    } else if (is_reminder(content, text)) {
        text_add_paragraph(&conversation_last(content->conversation, CHAT_TOOL)->text, text);
    } else {
        if (content->thought.length && span_equals(type, "thinking"))
            buffer_add_text(&content->thought, "\n\n");
        content_read_part(content, block);
    }
}

/* Reading messages */

/* The content of one that is not `shown` may still change the tools. */
static void add_content(Conversation *conversation, ChatRole role, Field field, bool shown) {
    AUTO(content_free) ChatContent content = {.conversation = conversation, .role = role};
    size_t before = conversation->count;
    if (!field_is(field, json_type_array))
        content_read(&content, field);
    for (Field block = {0}; field_next(field, &block);)
        add_block(&content, block);
    bool has_results = conversation->count > before;
    if (role == CHAT_ASSISTANT)
        content_add_to_turn(&content);
    else if (shown && (!content_is_empty(&content) || (role == CHAT_USER && !has_results)))
        content_add_message(&content);
}

static void add_message(Reading *reading, Field message, bool user_follows) {
    Field field = field_member(message, "role");
    ChatRole role;
    field_require(message, json_type_object);
    if (!chat_role_of(field, &role) || role == CHAT_DEVELOPER || role == CHAT_TOOL)
        field_invalid(field, "must be user, assistant or system");
    if (role == CHAT_SYSTEM)
        settings_update(reading, message);
    bool cleared = role == CHAT_SYSTEM && user_follows &&
                   json_says(message.value, "clear_at", "next_user_message");
    add_content(reading->conversation, role, field_member(message, "content"), !cleared);
}

void anthropic_read_message(Reading *reading) {
    Conversation *conversation = reading->conversation;
    Field body = reading->body, messages = field_member(body, "messages");
    settings_find(reading, ENDPOINT_MESSAGES);
    add_tools(conversation, field_typed(body, "tools", json_type_array));
    add_content(conversation, CHAT_SYSTEM, field_member(body, "system"), true);
    field_require(messages, json_type_array);
    size_t until_user = 0; /* the messages up to the last user's */
    for (Field message = {0}; field_next(messages, &message);)
        if (json_says(message.value, "role", "user"))
            until_user = message.next;
    for (Field message = {0}; field_next(messages, &message);)
        add_message(reading, message, message.next < until_user);
    if (!json_count(messages.value) || !conversation->count)
        field_invalid(messages, "must not be empty");
    /* A last message of the assistant's asks for that very text to be continued. */
    const ChatMessage *last = conversation_last(conversation, CHAT_ASSISTANT);
    conversation->continues = last && last->text.length && !last->calls;
    chat_read(reading);
    /* Claude Code drops the thinking of any other model than the one that it asked for. */
    reading->response->asked_model =
        xstrdup(json_text(body.value, "model", reading->response->model));
}

void anthropic_read_count(Reading *reading) {
    reading->request->encode_only = true;
    anthropic_read_message(reading);
}

/* Writing a whole response, and the parts that a stream shares */

static void write_fault(const Fault *fault, Buffer *out) {
    Error error = fault->error;
    if (fault->kind == FAULT_CONTEXT) /* clients match these words, and read the numbers */
        error_format(&error, "prompt is too long: %d tokens > %d maximum", fault->prompt_tokens,
                     fault->context - 1);
    json_printf(out, "{'type':'error','error':{'type':'%s','message':'%s'}}",
                fault_names[fault->kind].anthropic_type, error.text);
}

static void write_count(const IdList *ids, Buffer *out) {
    json_printf(out, "{'input_tokens':%zu}", ids->count);
}

/* With its text, or as a stream begins it. */
static void write_block(const ReplyBlock *block, Buffer *out) {
    if (block->kind == BLOCK_TEXT)
        json_printf(out, "{'type':'text','text':'%.*s'},", BYTES_OF(block->text));
    else if (block->kind == BLOCK_REASONING)
        json_printf(out, "{'type':'thinking','thinking':'%.*s','signature':'%s'},",
                    BYTES_OF(block->text), block->ended ? SIGNATURE : "");
    else
        json_printf(out, "{'type':'tool_use','id':'toolu_" ID_FORMAT "','name':'%.*s','input':%s},",
                    block->id, BYTES_OF(block->name), block->ended ? block->text.data : "{}");
}

static const char *stop_reason(const ReplyEvent *event) {
    int limit = event->response->max_tokens;
    const Choice *choice = event->choice;
    if (choice->finish == FINISH_LENGTH)
        return event->cause->usage->reply_tokens >= limit ? "max_tokens"
                                                          : "model_context_window_exceeded";
    /* A stream can't take back a malformed call, and "tool_use" would have clients run it. */
    bool all_ended = true;
    for (int i = 0; i < choice->count; i++)
        all_ended &= choice->blocks[i].ended;
    if (choice->finish == FINISH_CALLS && all_ended)
        return "tool_use";
    return event->cause->stop.length ? "stop_sequence" : "end_turn";
}

static void write_stop(const ReplyEvent *event, Buffer *out) {
    const char *reason = event->cause->kind == EVENT_FINISHED ? stop_reason(event) : NULL;
    if (reason && strcmp(reason, "stop_sequence") == 0)
        json_printf(out, "'stop_reason':'%s','stop_sequence':'%.*s'", reason,
                    BYTES_OF(event->cause->stop));
    else
        json_printf(out, "'stop_reason':'%s','stop_sequence':null", reason);
}

/* Clients add up the three counts of input. */
static void close_with_usage(const Usage *usage, Buffer *out) {
    json_printf(out,
                ",'usage':{'input_tokens':%d,'cache_creation_input_tokens':0,"
                "'cache_read_input_tokens':%d,'output_tokens':%d,"
                "'output_tokens_details':{'thinking_tokens':%d}}}",
                usage->prompt_tokens - usage->cached_tokens, usage->cached_tokens,
                usage->reply_tokens, usage->reasoning_tokens);
}

/* As a stream begins it, or whole. An unfinished call has no form here, and is left out. */
static void write_message(const ReplyEvent *event, Buffer *out) {
    json_printf(out,
                "{'id':'msg_" ID_FORMAT
                "','type':'message','role':'assistant','model':'%s','content':[",
                event->response->id, event->response->asked_model);
    for (int i = 0; i < event->choice->count && event->choice->blocks[i].ended; i++)
        write_block(&event->choice->blocks[i], out);
    json_printf(out, "],");
    write_stop(event, out);
    close_with_usage(event->cause->usage, out);
}

/* Writing a stream */

/* Opens a server-sent event, whose type is also the first member of its object. */
#define EVENT(type) "event: " type "\ndata: {'type':'" type "',"

static void begin(const ReplyEvent *event, Buffer *out) {
    json_printf(out, EVENT("message_start") "'message':");
    write_message(event, out);
    json_printf(out, "}\n\n");
}

static void begin_block(const ReplyEvent *event, Buffer *out) {
    json_printf(out,
                EVENT("content_block_start") "'index':%d,'content_block':", event->block->index);
    write_block(event->block, out);
    json_printf(out, "}\n\n");
}

static void send_delta(int index, const char *type, const char *key, Span text, Buffer *out) {
    json_printf(out,
                EVENT("content_block_delta") "'index':%d,'delta':{'type':'%s','%s':'%.*s'}}\n\n",
                index, type, key, BYTES_OF(text));
}

static void grow_block(const ReplyEvent *event, Buffer *out) {
    static const char *const deltas[][2] = {[BLOCK_REASONING] = {"thinking_delta", "thinking"},
                                            [BLOCK_TEXT] = {"text_delta", "text"},
                                            [BLOCK_CALL] = {"input_json_delta", "partial_json"}};
    const char *const *delta = deltas[event->block->kind];
    send_delta(event->block->index, delta[0], delta[1], event->text, out);
}

static void end_block(const ReplyEvent *event, Buffer *out) {
    int index = event->block->index;
    if (event->block->kind == BLOCK_REASONING)
        send_delta(index, "signature_delta", "signature", span_of_text(SIGNATURE), out);
    json_printf(out, EVENT("content_block_stop") "'index':%d}\n\n", index);
}

static void finish(const ReplyEvent *event, Buffer *out) {
    json_printf(out, EVENT("message_delta") "'delta':{");
    write_stop(event, out);
    json_printf(out, "}");
    close_with_usage(event->cause->usage, out);
    json_printf(out, "\n\n" EVENT("message_stop") "}\n\n");
}

static void fail(const ReplyEvent *event, Buffer *out) {
    buffer_add_text(out, "event: error\ndata: ");
    write_fault(event->cause->fault, out);
    buffer_add_text(out, "\n\n");
}

static void keep_alive(const ReplyEvent *event, Buffer *out) {
    (void)event;
    json_printf(out, EVENT("ping") "}\n\n");
}

const Dialect anthropic_dialect = {.write_fault = write_fault,
                                   .write_ids = write_count,
                                   .write_whole = write_message,
                                   .begin = begin,
                                   .begin_block = begin_block,
                                   .grow_block = grow_block,
                                   .end_block = end_block,
                                   .finish = finish,
                                   .fail = fail,
                                   .keep_alive = keep_alive};
