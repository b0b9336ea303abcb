/* OpenAI's Chat Completions and Completions. */
#include <math.h>

#include "base/utf8.h"
#include "reading.h"

/* Reading tools */

static void add_tool(Conversation *conversation, Field tool) {
    field_require(tool, json_type_object);
    Field type = field_typed(tool, "type", json_type_string);
    Field function = field_member(tool, "function");
    if (type.value && !field_equals(type, "function")) {
        /* One that the client expects the server to run, such as a web search, is skipped. */
        if (function.value || field_equals(type, "custom"))
            field_unsupported(type, "is '%.64s', and only 'function' is supported",
                              field_text(type).data);
    } else if (field_require(function, json_type_object)) {
        conversation_add_tool(conversation, function,
                              &(ToolOutline){.name = field_require_text(function, "name"),
                                             .parameters = field_member(function, "parameters"),
                                             .as_sent = tool.value});
    }
}

/* Of the body, or as in SGLang of a message. */
static void add_tools(Conversation *conversation, Field holder) {
    Field tools = field_typed(holder, "tools", json_type_array);
    for (Field tool = {0}; field_next(tools, &tool);)
        add_tool(conversation, tool);
}

/* Reading calls */

static void add_function_call(Conversation *conversation, Span id, Field function) {
    field_require(function, json_type_object);
    conversation_add_call(conversation, id, field_allow_text(function, "name"),
                          json_member(function.value, "arguments"));
}

/* Clients that gather a stream by index leave holes, names out, and types doubled. */
static void add_call(Conversation *conversation, Field call) {
    Field function = field_member(call, "function");
    json_object *custom = json_typed(call.value, "custom", json_type_object);
    Span id = span_of_json(json_member(call.value, "id"));
    if (custom && !function.value)
        conversation_add_custom_call(conversation, id, span_of_json(json_member(custom, "name")),
                                     json_member(custom, "input"));
    else if (field_allow(call, json_type_object))
        add_function_call(conversation, id, function);
}

static void add_calls(Conversation *conversation, Field message) {
    Field calls = field_member(message, "tool_calls"), old = field_member(message, "function_call");
    if (field_is(old, json_type_object) && !json_count(calls.value))
        add_function_call(conversation, span_of_text(""), old);
    else if (field_allow(calls, json_type_array))
        for (Field call = {0}; field_next(calls, &call);)
            add_call(conversation, call);
}

/* Reading messages */

/* Clients echo it under several names, and often under two at once. */
static void find_reasoning(ChatContent *content, json_object *message) {
    static const char *const names[] = {"reasoning_content", "reasoning",
                                        "reasoning_text",    "thinking",
                                        "reasoning_details", "thinking_blocks"};
    for (size_t i = 0; i < COUNT_OF(names) && !content->thought.length; i++)
        if (json_member(message, names[i]))
            content_add_thought(content, json_member(message, names[i]));
}

static void add_message(Conversation *conversation, Field field) {
    Field role = field_member(field, "role"), images = field_member(field, "images");
    ChatContent content = {.conversation = conversation, .role = CHAT_TOOL};
    field_require(field, json_type_object);
    if (!field_equals(role, "function") && !chat_role_of(role, &content.role))
        field_invalid(role, "must be system, developer, user, assistant or tool");
    if (!json_member(field.value, "content"))
        text_add(&content.text, span_of_json(json_member(field.value, "refusal")));
    content_read(&content, field_member(field, "content"));
    if (!field_is_empty(images) && !field_is(images, json_type_array)) /* Ollama's */
        content_read_image(&content, images);
    for (Field image = {0}; field_next(images, &image);)
        content_read_image(&content, image);
    find_reasoning(&content, field.value);
    add_tools(conversation, field);
    ChatMessage *message = content_add_message(&content);
    content_free(&content);
    message->name = span_of_json(json_member(field.value, "name"));
    message->call_id = span_of_json(json_member(field.value, "tool_call_id"));
    message->has_reasoning |=
        json_typed(field.value, "reasoning_content", json_type_string) != NULL;

    /* The clients of DeepSeek and Mistral, or of Kimi and Qwen, mark a message to be continued. */
    bool is_assistant = message->role == CHAT_ASSISTANT;
    conversation->continues = is_assistant && (json_flag(field.value, "prefix", false) ||
                                               json_flag(field.value, "partial", false));
    if (is_assistant)
        add_calls(conversation, field);
}

void openai_read_chat(Reading *reading) {
    Field messages = field_member(reading->body, "messages");
    settings_find(reading, ENDPOINT_CHAT);
    field_require(messages, json_type_array);
    add_tools(reading->conversation, reading->body);
    for (Field message = {0}; field_next(messages, &message);)
        add_message(reading->conversation, message);
    if (!reading->conversation->count)
        field_invalid(messages, "must not be empty");
    chat_read(reading);
}

/* Reading raw prompts */

static void add_prompt(Field prompt, int vocab_limit, Request *request) {
    if (request->kind == PROMPT_TEXT && field_require(prompt, json_type_string))
        text_add(&request->prompt, field_text(prompt));
    if (request->kind == PROMPT_IDS && field_require(prompt, json_type_array))
        for (Field id = {0}; field_next(prompt, &id);)
            ids_push(&request->ids, (int32_t)field_integer(id, 0, vocab_limit - 1));
}

static void read_prompts(Field prompts, int vocab_limit, Request *request) {
    Field first = json_count(prompts.value) ? field_item(prompts, 0) : (Field){0};
    bool is_list = field_is(first, json_type_string) || field_is(first, json_type_array);
    request->kind = field_is(is_list ? first : prompts, json_type_array) ? PROMPT_IDS : PROMPT_TEXT;
    if (!field_is(prompts, json_type_string) && !field_is(prompts, json_type_array))
        field_invalid(prompts, "must be a string, an array of token ids, or an array of either");
    if (!is_list) {
        add_prompt(prompts, vocab_limit, request);
        return;
    }
    if (json_count(prompts.value) > MAX_CHOICES)
        field_invalid(prompts, "may hold at most %d prompts; send smaller batches", MAX_CHOICES);
    for (Field prompt = {0}; field_next(prompts, &prompt);) {
        add_prompt(prompt, vocab_limit, request);
        ids_push(&request->prompt_ends, (int32_t)(request->prompt.length + request->ids.count));
    }
}

void openai_read_completion(Reading *reading) {
    settings_find(reading, ENDPOINT_COMPLETIONS);
    read_prompts(field_member(reading->body, "prompt"), reading->model->vocab_limit,
                 reading->request);
    generation_read(reading);
    reading->request->echo = field_flag(field_member(reading->body, "echo"), false);
    json_object_put(constraint_read(reading));
}

void openai_read_tokenize(Reading *reading) {
    Field body = reading->body;
    reading->request->encode_only = true;
    if (!json_member(body.value, "content") == !json_member(body.value, "messages")) {
        *body.fault = fault_of(FAULT_INVALID, "Give either 'content' or 'messages'.");
    } else if (json_member(body.value, "messages")) {
        openai_read_chat(reading);
    } else {
        settings_find(reading, ENDPOINT_COMPLETIONS);
        reading->request->kind = PROMPT_TEXT;
        text_add(&reading->request->prompt, field_require_text(body, "content"));
    }
}

/* Special tokens are spelled out, and the bytes of a broken character become U+FFFD. */
void openai_read_detokenize(Reading *reading) {
    enum { MAX_DETOKENIZED_BYTES = 8 << 20 };
    const VocabularyInfo *info = reading->model->vocabulary;
    const uint32_t *offsets = reading->model->token_table;
    const char *spellings = (const char *)(offsets + info->count + 1) + info->count;
    Field tokens = field_member(reading->body, "tokens");
    AUTO(buffer_free) Buffer bytes = {0};
    field_require(tokens, json_type_array);
    for (Field token = {0}; field_next(tokens, &token);) {
        int64_t id = field_integer(token, 0, info->count - 1);
        buffer_add(&bytes, spellings + offsets[id], offsets[id + 1] - offsets[id]);
        if (bytes.length > MAX_DETOKENIZED_BYTES)
            field_invalid(tokens, "may stand for at most %d MiB of text",
                          MAX_DETOKENIZED_BYTES >> 20);
    }
    size_t skipped = info->drops_first_space && *buffer_text(&bytes) == ' ';
    json_printf(&reading->response->ready, "{'content':'%.*s'}", (int)(bytes.length - skipped),
                buffer_text(&bytes) + skipped);
    reading->request->kind = PROMPT_IDS;
    reading->request->encode_only = true;
}

/* Writing logprobs */

/* JSON has no infinity; this floor is OpenAI's. */
static double logprob_of(const TokenLogprob *entry) {
    return fmaxf(entry->logprob, -9999);
}

/* The token's own entry stays open, and holds those of its `top` alternatives. */
static void add_for_chat(const TokenLogprob *entry, int top, Buffer *out) {
    for (int i = 0; i <= top; i++) {
        Span bytes = entry[i].bytes;
        json_printf(out, "{'token':'%.*s','logprob':%.9g,'bytes':[", BYTES_OF(bytes),
                    logprob_of(&entry[i]));
        for (size_t at = 0; at < bytes.length; at++)
            buffer_printf(out, "%d,", (unsigned char)bytes.data[at]);
        json_printf(out, i ? "]}," : "],'top_logprobs':[");
    }
    json_printf(out, "]},");
}

/* Tokens are keys here, so parts of characters must stay distinct. */
static void write_spelling(Span bytes, Buffer *out) {
    if (utf8_valid_length(bytes.data, bytes.length) == bytes.length) {
        json_printf(out, "'%.*s'", BYTES_OF(bytes));
        return;
    }
    buffer_add_text(out, "\"bytes:");
    for (size_t i = 0; i < bytes.length; i++)
        buffer_printf(out, "\\\\x%02x", (unsigned char)bytes.data[i]);
    buffer_add_byte(out, '"');
}

/* The token that was chosen is always among its alternatives. */
static void add_scores(const TokenLogprob *entry, int top, Choice *choice) {
    json_printf(&choice->logprobs[LIST_LOGPROBS], "%.9g,", logprob_of(entry));
    Buffer *alternatives = &choice->logprobs[LIST_TOP];
    json_printf(alternatives, "{");
    for (int i = 0; i <= top; i++) {
        if (i && spans_equal(entry[i].bytes, entry->bytes))
            continue;
        write_spelling(entry[i].bytes, alternatives);
        json_printf(alternatives, ":%.9g,", logprob_of(&entry[i]));
    }
    json_printf(alternatives, "},");
}

static void add_for_completion(const Logprobs *logprobs, Choice *choice) {
    size_t bytes = 0;
    for (int i = 0; i < logprobs->tokens; i++) {
        const TokenLogprob *entry = logprobs->entries + i * (1 + logprobs->top);
        write_spelling(entry->bytes, &choice->logprobs[LIST_TOKENS]);
        json_printf(&choice->logprobs[LIST_TOKENS], ",");
        if (i || !logprobs->of_prompt) {
            add_scores(entry, logprobs->top, choice);
        } else {
            json_printf(&choice->logprobs[LIST_LOGPROBS], "null,");
            json_printf(&choice->logprobs[LIST_TOP], "null,");
        }
        json_printf(&choice->logprobs[LIST_OFFSETS], "%zu,", choice->characters);
        for (size_t at = 0; at < entry->bytes.length; at++, bytes++)
            choice->characters +=
                bytes >= logprobs->added_bytes && (entry->bytes.data[at] & 0xC0) != 0x80;
    }
}

static void take_logprobs(const ReplyEvent *event) {
    const Logprobs *logprobs = &event->cause->logprobs;
    if (!event->response->is_chat) {
        add_for_completion(logprobs, event->choice);
        return;
    }
    for (int i = 0; i < logprobs->tokens; i++)
        add_for_chat(logprobs->entries + i * (1 + logprobs->top), logprobs->top,
                     &event->choice->logprobs[LIST_TOKENS]);
}

/* Appends the "logprobs" of a choice, and empties its lists. */
static void flush_logprobs(const Response *response, Choice *choice, Buffer *out) {
    Buffer *lists = choice->logprobs;
    if (!lists[LIST_TOKENS].length && (response->streamed || !response->has_logprobs))
        json_printf(out, ",'logprobs':null");
    else if (response->is_chat)
        json_printf(out, ",'logprobs':{'content':[%.*s],'refusal':null}",
                    BYTES_OF(lists[LIST_TOKENS]));
    else
        json_printf(out,
                    ",'logprobs':{'tokens':[%.*s],'token_logprobs':[%.*s],'top_logprobs':[%.*s],"
                    "'text_offset':[%.*s]}",
                    BYTES_OF(lists[LIST_TOKENS]), BYTES_OF(lists[LIST_LOGPROBS]),
                    BYTES_OF(lists[LIST_TOP]), BYTES_OF(lists[LIST_OFFSETS]));
    for (int i = 0; i < LOGPROB_LISTS; i++)
        buffer_truncate(&lists[i], 0);
}

/* Writing a body or a chunk: open_object, open_choice ... close_choice for each, close_object. */

static void open_object(const Response *response, Buffer *out) {
    const char *object = !response->is_chat   ? "text_completion"
                         : response->streamed ? "chat.completion.chunk"
                                              : "chat.completion";
    json_printf(out,
                "%s{'id':'%s-" ID_FORMAT "','object':'%s','created':%ld,'model':'%s','choices':[",
                response->streamed ? "data: " : "", response->is_chat ? "chatcmpl" : "cmpl",
                response->id, object, (long)response->created, response->model);
}

static void open_choice(const Response *response, const Choice *choice, Buffer *out) {
    const char *key = !response->is_chat ? "text" : response->streamed ? "delta" : "message";
    json_printf(out, "{'index':%d,'%s':", choice->index, key);
}

static void close_choice(const Response *response, Choice *choice, bool finished, Buffer *out) {
    static const char *const reasons[] = {
        [FINISH_STOP] = "stop", [FINISH_CALLS] = "tool_calls", [FINISH_LENGTH] = "length"};
    flush_logprobs(response, choice, out);
    json_printf(out, ",'finish_reason':'%s'},", finished ? reasons[choice->finish] : NULL);
}

static void close_object(const Response *response, const Usage *usage, Buffer *out) {
    json_printf(out, "]");
    if (usage) {
        json_printf(out,
                    ",'usage':{'prompt_tokens':%d,'completion_tokens':%d,'total_tokens':%d,"
                    "'prompt_tokens_details':{'cached_tokens':%d,",
                    usage->prompt_tokens, usage->reply_tokens,
                    usage->prompt_tokens + usage->reply_tokens, usage->cached_tokens);
        if (usage->image_tokens)
            json_printf(out, "'image_tokens':%d", usage->image_tokens);
        json_printf(out, "},'completion_tokens_details':{'reasoning_tokens':%d}}",
                    usage->reasoning_tokens);
        json_printf(out,
                    ",'timings':{'prompt_n':%d,'prompt_ms':%.3f,'predicted_n':%d,"
                    "'predicted_ms':%.3f,'draft_n':%d,'draft_n_accepted':%d,'rounds':%d,"
                    "'prompt_device_ms':%.3f,'draft_device_ms':%.3f,'verify_device_ms':%.3f,",
                    usage->prompt_tokens - usage->cached_tokens, usage->prompt_ms,
                    usage->reply_tokens, usage->reply_ms, usage->drafted, usage->accepted,
                    usage->rounds, usage->prompt_device_ms, usage->draft_device_ms,
                    usage->verify_device_ms);
        if (usage->image_tokens)
            json_printf(out, "'images_encoded':%d,'image_ms':%.3f", usage->images_encoded,
                        usage->image_ms);
        json_printf(out, "}");
    }
    json_printf(out, response->streamed ? "}\n\n" : "}");
}

/* Without its opening brace. */
static void write_call(const ReplyBlock *call, Buffer *out) {
    json_printf(out, "'id':'call_" ID_FORMAT "','type':'function',", call->id);
    json_printf(out, "'function':{'name':'%.*s','arguments':'%.*s'}},", BYTES_OF(call->name),
                BYTES_OF(call->text));
}

/* Writing a whole response */

void openai_write_fault(const Fault *fault, Buffer *out) {
    const FaultNames *names = &fault_names[fault->kind];
    json_printf(out, "{'error':{'message':'%s','param':'%s','type':'%s','code':'%s'}}",
                fault->error.text, *fault->field ? fault->field : NULL, names->openai_type,
                fault->code ?: names->openai_code);
}

static void write_ids(const IdList *ids, Buffer *out) {
    json_printf(out, "{'tokens':[");
    for (size_t i = 0; i < ids->count; i++)
        buffer_printf(out, "%d,", ids->ids[i]);
    json_printf(out, "]}");
}

static Buffer join(const Choice *choice, BlockKind kind) {
    Buffer text = {0};
    for (int i = 0; i < choice->count; i++)
        if (choice->blocks[i].kind == kind)
            text_add(&text, span_of(&choice->blocks[i].text));
    return text;
}

static void write_message(const Choice *choice, Span content, Buffer *out) {
    AUTO(buffer_free) Buffer reasoning = join(choice, BLOCK_REASONING);
    json_printf(out, "{'role':'assistant',");
    if (reasoning.length)
        json_printf(out, "'reasoning_content':'%.*s',", BYTES_OF(reasoning));
    for (int i = 0; i < choice->count; i++) {
        if (choice->blocks[i].kind != BLOCK_CALL)
            continue;
        json_printf(out, choice->blocks[i].call ? "{" : "'tool_calls':[{");
        write_call(&choice->blocks[i], out);
    }
    if (choice->calls)
        json_printf(out, "],");
    if (content.length || !choice->calls)
        json_printf(out, "'content':'%.*s'}", BYTES_OF(content));
    else
        json_printf(out, "'content':null}");
}

static void write_whole(const ReplyEvent *event, Buffer *out) {
    const Response *response = event->response;
    open_object(response, out);
    for (int i = 0; i < response->choice_count; i++) {
        Choice *choice = &response->choices[i];
        AUTO(buffer_free) Buffer content = join(choice, BLOCK_TEXT);
        open_choice(response, choice, out);
        if (response->is_chat)
            write_message(choice, span_of(&content), out);
        else
            json_printf(out, "'%.*s'", BYTES_OF(content));
        close_choice(response, choice, true, out);
    }
    close_object(response, event->cause->usage, out);
}

/* Writing a stream. A chunk has one kind of text, since some clients keep only one. There is no way
 * to say that a call was malformed, but its arguments will never parse. */

static const char end_of_stream[] = "data: [DONE]\n\n";

static void open_chunk(const Response *response, const Choice *choice, Buffer *out) {
    open_object(response, out);
    open_choice(response, choice, out);
}

static void close_chunk(const Response *response, Choice *choice, Buffer *out) {
    close_choice(response, choice, false, out);
    close_object(response, NULL, out);
}

static void begin(const ReplyEvent *event, Buffer *out) {
    const Response *response = event->response;
    for (int i = 0; i < response->choice_count && response->is_chat; i++) {
        open_chunk(response, &response->choices[i], out);
        json_printf(out, "{'role':'assistant','content':null}");
        close_chunk(response, &response->choices[i], out);
    }
}

static void begin_block(const ReplyEvent *event, Buffer *out) {
    if (event->block->kind != BLOCK_CALL)
        return;
    open_chunk(event->response, event->choice, out);
    json_printf(out, "{'tool_calls':[{'index':%d,", event->block->call);
    write_call(event->block, out);
    json_printf(out, "]}");
    close_chunk(event->response, event->choice, out);
}

static void grow_block(const ReplyEvent *event, Buffer *out) {
    BlockKind kind = event->block->kind;
    open_chunk(event->response, event->choice, out);
    if (!event->response->is_chat)
        json_printf(out, "'%.*s'", BYTES_OF(event->text));
    else if (kind == BLOCK_CALL)
        json_printf(out, "{'tool_calls':[{'index':%d,'function':{'arguments':'%.*s'}}]}",
                    event->block->call, BYTES_OF(event->text));
    else
        json_printf(out, "{'%s':'%.*s'}", kind == BLOCK_TEXT ? "content" : "reasoning_content",
                    BYTES_OF(event->text));
    close_chunk(event->response, event->choice, out);
}

static void finish(const ReplyEvent *event, Buffer *out) {
    const Response *response = event->response;
    const Usage *usage = event->cause->usage;
    open_chunk(response, event->choice, out);
    buffer_add_text(out, response->is_chat ? "{}" : "\"\"");
    close_choice(response, event->choice, true, out);
    if (usage && response->usage_apart) {
        close_object(response, NULL, out);
        open_object(response, out);
    }
    close_object(response, usage, out);
    buffer_add_text(out, usage ? end_of_stream : "");
}

static void fail(const ReplyEvent *event, Buffer *out) {
    buffer_add_text(out, "data: ");
    openai_write_fault(event->cause->fault, out);
    buffer_printf(out, "\n\n%s", end_of_stream);
}

const Dialect openai_dialect = {.write_fault = openai_write_fault,
                                .write_ids = write_ids,
                                .write_whole = write_whole,
                                .begin = begin,
                                .begin_block = begin_block,
                                .grow_block = grow_block,
                                .finish = finish,
                                .fail = fail,
                                .take_logprobs = take_logprobs};
