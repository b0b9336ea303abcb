#include "client.h"

#include <math.h>
#include <string.h>

#include "base/arguments.h"
#include "base/clock.h"
#include "base/memory.h"

enum { MAX_EVENT_BYTES = 16 << 20, GET_TIMEOUT_MS = 30000 };

/* Replies */

/* The message in an API's error document, or NULL. */
static const char *reply_error_text(const json_object *document) {
    json_object *problem = json_member(document, "error");
    if (json_object_is_type(problem, json_type_object))
        return json_text(problem, "message", json_object_get_string(problem));
    return problem ? json_object_get_string(problem) : NULL;
}

/* Appends a text member to its buffer, and tells the listener. True if it had any text. */
static bool take_text(Reply *reply, const json_object *object, const char *key, TextKind part,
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
    reply->call_count = MAX(reply->call_count, (int)index + 1);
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
    json_object *choice = json_item(json_member(chunk, "choices"), 0);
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
    json_object *message =
        client_message("assistant", buffer_text(&reply->content), reply->content.length);
    if (reply->reasoning.length > 0)
        add_text(message, "reasoning_content", &reply->reasoning);
    if (reply->call_count == 0)
        return message;
    json_object *calls = json_put_array(message, "tool_calls");
    for (const ToolCall *call = reply->calls; call < reply->calls + reply->call_count; call++) {
        json_object *entry = json_object_new_object();
        json_object_array_add(calls, entry);
        add_text(entry, "id", &call->id);
        json_put_text(entry, "type", "function");
        json_object *function = json_put_object(entry, "function");
        add_text(function, "name", &call->name);
        add_text(function, "arguments", &call->arguments);
    }
    return message;
}

void reply_free(Reply *reply) {
    for (int i = 0; i < reply->call_count; i++) {
        buffer_free(&reply->calls[i].id);
        buffer_free(&reply->calls[i].name);
        buffer_free(&reply->calls[i].arguments);
    }
    Buffer *texts[] = {&reply->reasoning, &reply->content, &reply->finish_reason, &reply->line,
                       &reply->event};
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        buffer_free(texts[i]);
    json_object_put(reply->usage);
    json_object_put(reply->timings);
}

/* Requests */

/* People give the server's root, its base URL or the route itself. */
static char *base_url_of(const char *url) {
    static const char *const suffixes[] = {"/", "/chat/completions", "/v1"};
    size_t length = strlen(url);
    for (size_t i = 0; i < COUNT_OF(suffixes); i++) {
        size_t tail = strlen(suffixes[i]);
        if (length >= tail && memcmp(url + length - tail, suffixes[i], tail) == 0)
            length -= tail;
    }
    return xasprintf("%.*s/v1", (int)length, url);
}

static bool explain_refusal(const HttpResponse *response, Error *error) {
    AUTO_PUT json_object *document = NULL;
    json_parse(buffer_text(response->body), response->body->length, &document, error);
    return error_set(error, "HTTP status %ld%s: %.400s", response->status,
                     response->status == 401 ? " (see --api-key)" : "",
                     reply_error_text(document) ?: buffer_text(response->body));
}

bool client_init(Client *client, const ClientConfig *config, Error *error) {
    AUTO_FREE char *url = server_find_url(config->url, config->run_dir, error);
    *client = (Client){
        .config = *config,
        .base_url = url ? base_url_of(url) : NULL,
        .http = http_new(),
    };
    const char *key = config->api_key ? config->api_key : variable_read("COPPICE_API_KEY");
    client->config.api_key = key && *key ? key : NULL;
    return url;
}

/* `path` is from the server's root. *document is NULL unless the answer is JSON. */
static bool get(Client *client, const char *path, HttpResponse *response, json_object **document,
                Error *error) {
    int root_length = (int)(strlen(client->base_url) - strlen("/v1"));
    AUTO_FREE char *url = xasprintf("%.*s%s", root_length, client->base_url, path);
    HttpRequest request = {.url = url,
                           .bearer = client->config.api_key,
                           .timeout_ms = GET_TIMEOUT_MS,
                           .cancel = client->config.cancel};
    if (!http_send(client->http, &request, response, error))
        return error_wrap(error, "can't reach the server");
    if (response->status == 401)
        return explain_refusal(response, error);
    json_parse(buffer_text(response->body), response->body->length, document, error);
    return true;
}

/* Coppice also lists those that embed or rerank. */
static json_object *first_chat_model(json_object *models) {
    for (size_t i = 0; i < json_count(models); i++)
        if (strcmp(json_text(json_item(models, i), "task", "generate"), "generate") == 0)
            return json_item(models, i);
    return json_item(models, 0);
}

bool client_open(Client *client, const ClientConfig *config, Error *error) {
    HttpResponse response;
    json_object *list;
    if (!client_init(client, config, error) || !get(client, "/v1/models", &response, &list, error))
        return false;
    json_object *first = first_chat_model(json_member(list, "data"));
    client->model = xstrdup(config->model ? config->model : json_text(first, "id", "default"));
    client->is_coppice = strcmp(json_text(first, "owned_by", ""), "coppice") == 0;
    json_object_put(list);
    return true;
}

json_object *client_get_status(Client *client, const char *model, Error *error) {
    AUTO(buffer_free) Buffer path = {0};
    buffer_add_text(&path, model ? "/status?model=" : "/status");
    for (const char *byte = model ?: ""; *byte; byte++)
        buffer_printf(&path, "%%%02X", (unsigned char)*byte);
    HttpResponse response;
    json_object *status;
    if (!get(client, path.data, &response, &status, error))
        return NULL;
    if (response.status == 200 && json_typed(status, "roles", json_type_object))
        return status;
    if (model && response.status == 400 && reply_error_text(status))
        error_format(error, "%s", reply_error_text(status));
    else
        error_format(error, "/status gave HTTP status %ld and no Coppice server's report",
                     response.status);
    json_object_put(status);
    return NULL;
}

void client_close(Client *client) {
    http_free(client->http);
    free(client->base_url);
    free(client->model);
}

json_object *client_message(const char *role, const char *text, size_t length) {
    json_object *message = json_object_new_object();
    json_put_text(message, "role", role);
    json_object_object_add(message, "content", json_object_new_string_len(text, (int)length));
    return message;
}

json_object *client_new_request(const Client *client, json_object *messages) {
    json_object *request = json_object_new_object();
    json_put_text(request, "model", client->model);
    json_object_object_add(request, "messages", json_object_get(messages));
    json_object_object_add(request, "stream", json_object_new_boolean(true));
    json_object_object_add(json_put_object(request, "stream_options"), "include_usage",
                           json_object_new_boolean(true));
    return request;
}

typedef struct {
    Reply *reply;
    Latency *latency;
    double sent_ms;
} TimedReply;

static bool receive(void *context, long status, const char *data, size_t bytes, Error *error) {
    (void)status;
    TimedReply *exchange = context;
    double arrived_ms = clock_ms() - exchange->sent_ms;
    bool ok = reply_feed(exchange->reply, data, bytes, error);
    if (exchange->reply->begun && isnan(exchange->latency->first_ms))
        exchange->latency->first_ms = arrived_ms;
    return ok;
}

bool client_chat(Client *client, json_object *request, const char *session, Reply *reply,
                 Latency *latency, Error *error) {
    AUTO_FREE char *url = xasprintf("%s/chat/completions", client->base_url);
    AUTO_FREE char *header = session ? xasprintf("X-Session-ID: %s", session) : NULL;
    TimedReply exchange = {reply, latency, 0};
    HttpRequest post = {
        .url = url,
        .bearer = client->config.api_key,
        .header = header,
        .json = json_object_to_json_string_ext(request, JSON_C_TO_STRING_NOSLASHESCAPE),
        .timeout_ms = client->config.timeout_seconds * 1000L,
        .sink = receive,
        .context = &exchange,
        .cancel = client->config.cancel,
    };
    HttpResponse response;
    latency->first_ms = NAN;
    exchange.sent_ms = clock_ms();
    bool ok = http_send(client->http, &post, &response, error);
    latency->total_ms = clock_ms() - exchange.sent_ms;
    return ok && (response.status / 100 == 2 ? reply_finish(reply, error)
                                             : explain_refusal(&response, error));
}
