/* OpenAI's Responses: what is sent back, whole or as a stream. */
#include "responses.h"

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
