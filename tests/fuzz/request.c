/* The input is a body, which every route's reader gets. What a reader accepts must be fit for the
 * services, and its dialect must answer it, or refuse it, in valid JSON. */
#include <math.h>

#include "base/memory.h"
#include "base/utf8.h"
#include "grammar/constraint.h"
#include "services/gateway/api/response.h"

enum { VOCAB_LIMIT = 100, WIDTH = 2 };

static const struct {
    const Dialect *dialect;
    RequestReader *read;
} routes[] = {
    {&openai_dialect, openai_read_chat},        {&openai_dialect, openai_read_completion},
    {&openai_dialect, openai_read_tokenize},    {&responses_dialect, responses_read},
    {&responses_dialect, responses_read_count}, {&anthropic_dialect, anthropic_read_message},
    {&anthropic_dialect, anthropic_read_count}, {&openai_dialect, openai_read_detokenize},
    {&pooling_dialect, embeddings_read},        {&pooling_dialect, rerank_read},
};

static void require_json(Span text) {
    json_object *value;
    Error error;
    REQUIRE(utf8_valid_length(text.data, text.length) == text.length);
    REQUIRE(json_parse(text.data, text.length, &value, &error));
    json_object_put(value);
}

static void require_events(const Buffer *stream) {
    static const char marker[] = "data: {";
    for (const char *line = buffer_text(stream); *line; line = strchr(line, '\n') + 1) {
        REQUIRE(strchr(line, '\n'));
        if (strncmp(line, marker, strlen(marker)) != 0)
            continue;
        const char *json = strchr(line, '{');
        require_json((Span){json, strcspn(json, "\n")});
    }
}

static void require_fit(const Request *request) {
    const Sampling *sampling = &request->sampling;
    REQUIRE(isfinite(sampling->temperature) && sampling->top_k >= 0 && request->max_tokens >= 0);
    REQUIRE(request->choices <= MAX_CHOICES && request->top_logprobs <= MAX_TOP_LOGPROBS);
    REQUIRE(request->salt.length <= MAX_SALT_BYTES);
    for (size_t i = 0; i < sampling->logit_bias_count; i++)
        REQUIRE(sampling->logit_bias[i].token >= 0 && sampling->logit_bias[i].token < VOCAB_LIMIT);
    for (size_t i = 0; i < request->ids.count; i++)
        REQUIRE(request->ids.ids[i] >= 0 && request->ids.ids[i] < VOCAB_LIMIT);
    for (size_t i = 0; i < request->inputs.ids.count; i++)
        REQUIRE(request->inputs.ids.ids[i] >= 0 && request->inputs.ids.ids[i] < VOCAB_LIMIT);
    if (request->kind == PROMPT_CHAT) { /* which may nest a little deeper than its body */
        json_tokener *tokener = json_tokener_new_ex(2 * JSON_MAX_DEPTH);
        json_object *prompt = json_tokener_parse_ex(tokener, request->prompt.data, -1);
        REQUIRE(json_count(json_member(prompt, "messages")));
        json_object_put(prompt);
        json_tokener_free(tokener);
    }
    if (request->constraint) {
        Span json = compact_json(request->constraint);
        Error error;
        REQUIRE(constraint_check(json.data, json.length, &error));
    }
}

static void answer(const Request *request, Response *response, Buffer *out) {
    if (request->encode_only) {
        response_write(response, &(Event){.kind = EVENT_ENCODED, .ids = &request->ids}, out);
        return;
    }
    if (request->kind == PROMPT_POOLED) {
        for (int i = 0; i < request->inputs.count * WIDTH; i++)
            request->inputs.values[i] = 1.0f / (float)(1 + i);
        response_write(response, &(Event){.kind = EVENT_POOLED, .usage = &(Usage){0}}, out);
        return;
    }
    Pieces pieces = {0};
    pieces_add(&pieces, PIECE_CONTENT, span_of_text("a\n"));
    if (request->tools) {
        json_object *tool = json_member(json_object_array_get_idx(request->tools, 0), "function");
        const char *name = json_text(tool, "name", "");
        utf8_add_repaired(pieces_open(&pieces, PIECE_CALL), name, strlen(name), true);
        pieces_add(&pieces, PIECE_ARGUMENTS, span_of_text("{\"input\": \"x\"}"));
    }
    Usage usage = {.prompt_tokens = 1};
    response_write(response, &(Event){.kind = EVENT_ACCEPTED, .usage = &usage}, out);
    for (int i = request->choices - 1; i >= 0; i--) {
        Event event = {.kind = EVENT_PIECES, .choice = i, .pieces = &pieces};
        response_write(response, &event, out);
        event = (Event){.kind = EVENT_FINISHED,
                        .choice = i,
                        .stop = span_of_text(""),
                        .usage = i ? NULL : &usage};
        response_write(response, &event, out);
    }
    pieces_free(&pieces);
}

static void serve(const Dialect *dialect, RequestReader *read, Span text) {
    CallFormat format = text.length % 2 ? CALL_FORMAT_XML : CALL_FORMAT_JSON;
    static const uint32_t empty_tokens[2 * VOCAB_LIMIT];
    Capabilities model = {256,
                          VOCAB_LIMIT,
                          true,
                          &(Sampling){0},
                          .call_format = format,
                          .vocabulary = &(VocabularyInfo){VOCAB_LIMIT, .trailing_tokens_count = 1},
                          .width = WIDTH,
                          .normalized = true,
                          .token_table = empty_tokens,
                          .takes_images = text.length % 3};
    Request request = {0};
    Response response = {.dialect = dialect, .model = "m"};
    Fault fault;
    bool ok = request_read(read, text, &model, &request, &response, &fault);
    Buffer out = {0};
    if (ok) {
        require_fit(&request);
        answer(&request, &response, &out);
    } else {
        dialect->write_fault(&fault, &out);
        REQUIRE(fault_names[fault.kind].status / 100 == 4);
    }
    if (ok && response.streamed)
        require_events(&out);
    else
        require_json(span_of(&out));
    buffer_free(&out);
    response_free(&response);
    request_free(&request);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    for (size_t i = 0; i < COUNT_OF(routes); i++)
        serve(routes[i].dialect, routes[i].read, (Span){(const char *)data, size});
    return 0;
}
