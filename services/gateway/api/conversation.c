#include "conversation.h"

enum { MAX_TOOLS = 2048 };

static const char *const role_names[] = {[CHAT_SYSTEM] = "system",
                                         [CHAT_DEVELOPER] = "developer",
                                         [CHAT_USER] = "user",
                                         [CHAT_ASSISTANT] = "assistant",
                                         [CHAT_TOOL] = "tool"};

Conversation conversation_new(const Capabilities *model, RequestImages *images) {
    return (Conversation){.model = model,
                          .images = images,
                          .tools = json_object_new_array(),
                          .listed = json_object_new_array(),
                          .functions = json_object_new_object(),
                          .unseen = json_object_new_object()};
}

void conversation_free(Conversation *conversation) {
    for (size_t i = 0; i < conversation->count; i++) {
        buffer_free(&conversation->messages[i].text);
        ids_free(&conversation->messages[i].images);
        buffer_free(&conversation->messages[i].reasoning);
    }
    for (size_t i = 0; i < conversation->call_count; i++) {
        buffer_free(&conversation->calls[i].name);
        buffer_free(&conversation->calls[i].arguments);
    }
    buffer_free(&conversation->marks);
    free(conversation->messages);
    free(conversation->calls);
    json_object_put(conversation->tools);
    json_object_put(conversation->listed);
    json_object_put(conversation->functions);
    json_object_put(conversation->unseen);
}

/* History */

bool chat_role_of(Field field, ChatRole *role) {
    for (*role = 0; *role < COUNT_OF(role_names); (*role)++)
        if (field_equals(field, role_names[*role]))
            return true;
    return false;
}

ChatMessage *conversation_add(Conversation *conversation, ChatRole role, Span text) {
    conversation->messages =
        array_grow(conversation->messages, conversation->count, sizeof(ChatMessage));
    ChatMessage *message = &conversation->messages[conversation->count++];
    *message = (ChatMessage){.role = role, .first_call = conversation->call_count};
    text_add(&message->text, text);
    if (role == CHAT_USER)
        conversation->medium.kind = NULL;
    return message;
}

ChatMessage *conversation_last(const Conversation *conversation, ChatRole role) {
    ChatMessage *last =
        conversation->count ? &conversation->messages[conversation->count - 1] : NULL;
    return last && last->role == role ? last : NULL;
}

ChatMessage *conversation_turn(Conversation *conversation) {
    ChatMessage *last = conversation_last(conversation, CHAT_ASSISTANT);
    return last ? last : conversation_add(conversation, CHAT_ASSISTANT, span_of_text(""));
}

void conversation_add_call(Conversation *conversation, Span id, Span name, json_object *arguments) {
    conversation_turn(conversation)->calls++;
    conversation->calls =
        array_grow(conversation->calls, conversation->call_count, sizeof(ChatCall));
    ChatCall *call = &conversation->calls[conversation->call_count++];
    *call = (ChatCall){.id = id};
    text_add(&call->name, name);
    text_add(&call->arguments, compact_json(arguments));
}

void conversation_add_custom_call(Conversation *conversation, Span id, Span name,
                                  json_object *input) {
    AUTO_PUT json_object *arguments = json_object_new_object();
    json_object_object_add(arguments, CUSTOM_PARAMETER,
                           input ? json_object_get(input) : json_object_new_string(""));
    conversation_add_call(conversation, id, name, arguments);
}

void conversation_instruct(Conversation *conversation, const char *text) {
    ChatMessage added = *conversation_add(conversation, CHAT_SYSTEM, span_of_text(text));
    ChatMessage *place = conversation->messages, *last = place + conversation->count - 1;
    while (place < last && (place->role == CHAT_SYSTEM || place->role == CHAT_DEVELOPER))
        place++;
    memmove(place + 1, place, (size_t)(last - place) * sizeof *place);
    *place = added;
}

/* Tools */

void tool_add_name(Span space, Span name, Buffer *out) {
    text_add(out, space);
    buffer_add_text(out, space.length ? "." : ""); /* OpenAI allows none in a name */
    text_add(out, name);
}

void tool_read_name(Field item, Buffer *out) {
    Span space = field_allow_text(item, "namespace");
    tool_add_name(space, field_require_text(item, "name"), out);
}

static json_object *describe_tool(const ToolOutline *tool, bool strict) {
    json_object *outline = json_object_new_object();
    json_put_text(outline, "type", "function");
    json_object *function = json_put_object(outline, "function");
    json_object_object_add(function, "name", json_of_span(tool->name));
    if (tool->description.length)
        json_object_object_add(function, "description", json_of_span(tool->description));
    json_share(function, "parameters", tool->parameters.value);
    if (strict)
        json_object_object_add(function, "strict", json_object_new_boolean(true));
    return outline;
}

void conversation_add_tool(Conversation *conversation, Field source, const ToolOutline *tool) {
    if (!*tool->name.data)
        field_invalid(field_member(source, "name"), "must not be empty");
    if (json_member(conversation->functions, tool->name.data))
        return;
    if (json_count(conversation->tools) == MAX_TOOLS)
        field_invalid(((Field){.path = "tools", .fault = source.fault}),
                      "may have at most %d tools", MAX_TOOLS);
    bool strict = field_flag(field_member(source, "strict"), false);
    if (field_allow(tool->parameters, json_type_object) &&
        compact_json(tool->parameters.value).length > MAX_SCHEMA_BYTES)
        field_invalid(tool->parameters, "may be at most %d MiB long", MAX_SCHEMA_BYTES >> 20);

    json_object *outline =
        tool->as_sent ? json_object_get(tool->as_sent) : describe_tool(tool, strict);
    json_object *function = json_member(outline, "function");
    json_object_array_add(conversation->tools, outline);
    json_share(conversation->functions, tool->name.data, function);
    if (tool->deferred)
        json_share(conversation->unseen, tool->name.data, function);
    else
        json_object_array_add(conversation->listed, json_object_get(outline));
}

void conversation_reveal_tool(Conversation *conversation, const char *name, Buffer *text) {
    json_object *function = json_member(conversation->unseen, name);
    if (function)
        buffer_printf(text, "This function is now available: %s\n", compact_json(function).data);
    else
        buffer_printf(text, "The function %s is available.\n", name);
    json_object_object_del(conversation->unseen, name);
}

/* Pairing. Templates show no ids, so the model pairs results with calls by their position. */

/* An assistant's messages in a row, [turn, after), then all others up to its next, [after, end). */
typedef struct {
    ChatMessage *turn, *after, *end;
    ChatCall *calls;
    size_t call_count;
} ToolRound;

static ToolRound round_at(const Conversation *conversation, ChatMessage *start) {
    ChatMessage *limit = conversation->messages + conversation->count;
    ToolRound round = {.turn = start, .after = start};
    for (; round.after < limit && round.after->role == CHAT_ASSISTANT; round.after++)
        round.call_count += round.after->calls;
    for (round.end = round.after; round.end < limit && round.end->role != CHAT_ASSISTANT;)
        round.end++;
    round.calls = round.call_count ? conversation->calls + start->first_call : NULL;
    return round;
}

/* Without an id, as in the old form of calls, the function's name stands for one. */
static const char *pairing_key(Span id, Span name) {
    return id.length ? id.data : name.length ? name.data : "";
}

static void pair(ChatCall *call, ChatMessage *result) {
    call->result = result;
    result->is_paired = true;
}

/* Calls of one id get its results in order. False if no result names a call. */
static bool pair_by_id(const ToolRound *round) {
    AUTO_PUT json_object *waiting =
        json_object_new_object(); /* key -> the first call without a result */
    for (size_t i = round->call_count; i-- > 0;) {
        const char *key = pairing_key(round->calls[i].id, span_of(&round->calls[i].name));
        round->calls[i].next_alike = json_object_get_uint64(json_member(waiting, key));
        json_object_object_add(waiting, key, json_object_new_uint64(i));
    }
    bool any = false;
    for (ChatMessage *result = round->after; result < round->end; result++) {
        json_object *index = json_member(waiting, pairing_key(result->call_id, result->name));
        ChatCall *call = &round->calls[json_object_get_uint64(index)];
        if (result->role != CHAT_TOOL || !index || call->result)
            continue;
        pair(call, result);
        any = true;
        if (call->next_alike)
            json_object_set_uint64(index, call->next_alike);
    }
    return any;
}

/* Returns how many of the calls need a result written, so that none stands in another's place. */
static size_t pair_results(const ToolRound *round) {
    if (!round->call_count || !pair_by_id(round))
        return 0;
    bool has_strays = false;
    size_t gap = 0;
    for (ChatMessage *result = round->after; result < round->end; result++) {
        if (result->role != CHAT_TOOL || result->is_paired)
            continue;
        while (gap < round->call_count && round->calls[gap].result)
            gap++;
        if (gap < round->call_count && !result->call_id.length)
            pair(&round->calls[gap], result);
        else
            has_strays = true;
    }
    size_t needed = round->call_count;
    while (!has_strays && !round->calls[needed - 1].result)
        needed--;
    return needed;
}

/* Writing */

static void write_content(const ChatMessage *message, Buffer *out) {
    const char *text = buffer_text(&message->text);
    const IdList *images = &message->images;
    int done = 0;
    json_printf(out, images->count ? "'content':[" : "'content':");
    for (size_t i = 0; i < images->count; done = images->ids[i], i += 2)
        json_printf(out, "'%.*s',%d,", images->ids[i] - done, text + done, images->ids[i + 1]);
    json_printf(out, "'%.*s'%s,", (int)message->text.length - done, text + done,
                images->count ? "]" : "");
}

static void mark_message(Conversation *conversation, const ChatMessage *message, size_t start) {
    MessageMark mark = {start, MARK_OTHER, (int)message->images.count / 2};
    if (message->role == CHAT_SYSTEM || message->role == CHAT_DEVELOPER)
        mark.kind = MARK_SYSTEM;
    else if (message->role == CHAT_USER)
        mark.kind = MARK_USER;
    else if (message->role == CHAT_ASSISTANT &&
             (message == conversation->messages || message[-1].role != CHAT_ASSISTANT))
        mark.kind = MARK_TURN;
    buffer_add(&conversation->marks, &mark, sizeof mark);
}

static void write_message(Conversation *conversation, const ChatMessage *message, Buffer *out) {
    if (conversation->may_be_cut)
        mark_message(conversation, message, out->length);
    json_printf(out, "{'role':'%s',", role_names[message->role]);
    write_content(message, out);
    if (message->name.length)
        json_printf(out, "'name':'%.*s',", BYTES_OF(message->name));
    if (message->call_id.length)
        json_printf(out, "'tool_call_id':'%.*s',", BYTES_OF(message->call_id));
    if (message->has_reasoning)
        json_printf(out, "'reasoning_content':'%.*s',", BYTES_OF(message->reasoning));
    for (size_t i = 0; i < message->calls; i++) {
        const ChatCall *call = &conversation->calls[message->first_call + i];
        json_printf(out, "%s{'type':'function','function':{'name':'%.*s','arguments':%s},",
                    i ? "" : "\"tool_calls\":[", BYTES_OF(call->name), call->arguments.data);
        if (call->id.length)
            json_printf(out, "'id':'%.*s'", BYTES_OF(call->id));
        json_printf(out, "},");
    }
    json_printf(out, message->calls ? "]}," : "},");
}

static void write_round(Conversation *conversation, const ToolRound *round, Buffer *out) {
    for (const ChatMessage *message = round->turn; message < round->after; message++)
        write_message(conversation, message, out);
    for (size_t i = 0, needed = pair_results(round); i < needed; i++) {
        const ChatCall *call = &round->calls[i];
        ChatMessage missing = {
            CHAT_TOOL, {"[no result]", strlen("[no result]"), 0}, .call_id = call->id};
        write_message(conversation, call->result ? call->result : &missing, out);
    }
    for (const ChatMessage *message = round->after; message < round->end; message++)
        if (!message->is_paired)
            write_message(conversation, message, out);
}

void conversation_write(Conversation *conversation, bool with_tools, Buffer *out) {
    json_printf(out, "'messages':[");
    for (size_t i = 0; i < conversation->count;) {
        ToolRound round = round_at(conversation, &conversation->messages[i]);
        write_round(conversation, &round, out);
        i += (size_t)(round.end - round.turn);
    }
    json_printf(out, "],");
    /* With none listed, the prompt would not say how to call one. */
    json_object *tools =
        json_count(conversation->listed) ? conversation->listed : conversation->tools;
    if (with_tools)
        json_printf(out, "'tools':%s,", compact_json(tools).data);
}
