#include "reply.h"

#include <string.h>

#include "base/memory.h"

enum { MAX_EVENT_BYTES = 16 << 20 };

const char *reply_error_text(const json_object *document) {
    json_object *problem = json_member(document, "error");
    if (json_object_is_type(problem, json_type_object))
        return json_text(problem, "message", json_object_get_string(problem));
    return problem ? json_object_get_string(problem) : NULL;
}

/* Appends a text member to its buffer, and tells the listener. True if it had any text. */
static bool take_text(Reply *reply, const json_object *object, const char *key, ReplyPart part,
                      Buffer *out) {
    json_object *text = json_typed(object, key, json_type_string);
    size_t length = text ? (size_t)json_object_get_string_len(text) : 0;
    if (length == 0)
        return false;
    buffer_add(out, json_object_get_string(text), length);
    reply->begun = true;
    if (reply->listener)
        reply->listener(reply->context, part, json_object_get_string(text), length);
    return true;
}

static void replace_text(Buffer *out, const char *text) {
    if (*text) {
        buffer_truncate(out, 0);
        buffer_add_text(out, text);
    }
}

static bool take_call(Reply *reply, const json_object *delta, Error *error) {
    /* Some servers leave the index out, and begin each call with its id. */
    bool begins = json_member(delta, "id") || reply->call_count == 0;
    double index = json_number(delta, "index", reply->call_count - !begins);
    if (!(index >= 0 && index < MAX_TOOL_CALLS))
        return error_set(error, "the server sent a tool call with the index %g", index);
    while (reply->call_count <= (int)index) {
        reply->calls = xrealloc(reply->calls, (size_t)(reply->call_count + 1) * sizeof(ToolCall));
        reply->calls[reply->call_count++] = (ToolCall){0};
    }
    ToolCall *call = &reply->calls[(int)index];
    json_object *function = json_member(delta, "function");
    reply->begun = true;
    replace_text(&call->id, json_text(delta, "id", ""));
    take_text(reply, function, "name", PART_CALL_NAME, &call->name);
    take_text(reply, function, "arguments", PART_CALL_ARGUMENTS, &call->arguments);
    return true;
}

static void keep_member(json_object **kept, const json_object *chunk, const char *key) {
    json_object *member = json_typed(chunk, key, json_type_object);
    if (member) {
        json_object_put(*kept);
        *kept = json_object_get(member);
    }
}

static bool take_chunk(Reply *reply, const json_object *chunk, Error *error) {
    const char *problem = reply_error_text(chunk);
    if (problem)
        return error_set(error, "the server broke off: %s", problem);
    keep_member(&reply->usage, chunk, "usage");
    keep_member(&reply->timings, chunk, "timings");
    json_object *choices = json_member(chunk, "choices");
    json_object *choice = json_count(choices) ? json_object_array_get_idx(choices, 0) : NULL;
    replace_text(&reply->finish_reason, json_text(choice, "finish_reason", ""));

    json_object *delta = json_member(choice, "delta"), *calls = json_member(delta, "tool_calls");
    if (!take_text(reply, delta, "reasoning_content", PART_REASONING, &reply->reasoning))
        take_text(reply, delta, "reasoning", PART_REASONING, &reply->reasoning);
    take_text(reply, delta, "content", PART_CONTENT, &reply->content);
    for (size_t i = 0; i < json_count(calls); i++)
        if (!take_call(reply, json_object_array_get_idx(calls, i), error))
            return false;
    return true;
}

static bool take_event(Reply *reply, Error *error) {
    Buffer *event = &reply->event;
    json_object *chunk = NULL;
    bool ok = true;
    if (strcmp(buffer_text(event), "[DONE]") == 0)
        reply->done = true;
    else if (event->length > 0)
        ok = json_parse(event->data, event->length, &chunk, error)
                 ? take_chunk(reply, chunk, error)
                 : error_wrap(error, "the server sent a bad event");
    json_object_put(chunk);
    buffer_truncate(event, 0);
    return ok;
}

/* An event is its "data:" lines, up to an empty line. Comments and other fields mean nothing. */
static bool take_line(Reply *reply, Error *error) {
    const char *line = buffer_text(&reply->line);
    size_t length = reply->line.length;
    length -= length > 0 && line[length - 1] == '\r';
    if (strncmp(line, "data:", 5) == 0) {
        size_t start = 5 + (line[5] == ' ');
        if (reply->event.length > 0)
            buffer_add_byte(&reply->event, '\n');
        buffer_add(&reply->event, line + start, length - start);
    }
    buffer_truncate(&reply->line, 0);
    return length > 0 || take_event(reply, error);
}

bool reply_feed(Reply *reply, const char *data, size_t bytes, Error *error) {
    for (const char *end = data + bytes; data < end;) {
        const char *newline = memchr(data, '\n', (size_t)(end - data));
        buffer_add(&reply->line, data, (size_t)((newline ? newline : end) - data));
        if (reply->line.length + reply->event.length > MAX_EVENT_BYTES)
            return error_set(error, "the server sent an endless event");
        if (!newline)
            break;
        if (!take_line(reply, error))
            return false;
        data = newline + 1;
    }
    return true;
}

bool reply_finish(Reply *reply, Error *error) {
    return reply_feed(reply, "\n\n", 2, error) &&
           (reply->done || reply->finish_reason.length > 0 ||
            error_set(error, "the server's stream ended before the reply did"));
}

static void add_text(json_object *object, const char *key, const Buffer *text) {
    json_object_object_add(object, key,
                           json_object_new_string_len(buffer_text(text), (int)text->length));
}

json_object *reply_message(const Reply *reply) {
    json_object *message = json_object_new_object();
    json_object_object_add(message, "role", json_object_new_string("assistant"));
    add_text(message, "content", &reply->content);
    if (reply->reasoning.length > 0)
        add_text(message, "reasoning_content", &reply->reasoning);
    if (reply->call_count == 0)
        return message;
    json_object *calls = json_object_new_array();
    for (const ToolCall *call = reply->calls; call < reply->calls + reply->call_count; call++) {
        json_object *entry = json_object_new_object(), *function = json_object_new_object();
        add_text(function, "name", &call->name);
        add_text(function, "arguments", &call->arguments);
        add_text(entry, "id", &call->id);
        json_object_object_add(entry, "type", json_object_new_string("function"));
        json_object_object_add(entry, "function", function);
        json_object_array_add(calls, entry);
    }
    json_object_object_add(message, "tool_calls", calls);
    return message;
}

void reply_free(Reply *reply) {
    for (int i = 0; i < reply->call_count; i++) {
        buffer_free(&reply->calls[i].id);
        buffer_free(&reply->calls[i].name);
        buffer_free(&reply->calls[i].arguments);
    }
    free(reply->calls);
    Buffer *texts[] = {&reply->reasoning, &reply->content, &reply->finish_reason, &reply->line,
                       &reply->event};
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        buffer_free(texts[i]);
    json_object_put(reply->usage);
    json_object_put(reply->timings);
}
