/* The tokenizer service's code on a pipe, for tests/oracle.
 *
 *     text                   takes `render`: [source, variables] in JSON
 *     text FOLDER [on|off|auto [TEMPLATE]]
 *                            also `raw` and `chat`, the payloads of Encode, `info`, and
 *                            `time`, a chat that is answered without its text and ids;
 *                            `batch`: the fields of EncodeBatch and its "texts", in JSON; and
 *                            `decode`: a list of ids
 *
 * A request is a line "COMMAND BYTES [CONTEXT]" and then that many bytes. Each answer is one line
 * of JSON. */
#include <stdio.h>

#include "base/clock.h"
#include "base/json.h"
#include "service/inputs.h"
#include "services/tokenizer/tokenizer.h"

static void add_text(json_object *answer, const char *key, Text text) {
    json_object_object_add(answer, key, json_object_new_string_len(text.bytes, (int)text.length));
}

static void add_number(json_object *answer, const char *key, double number) {
    json_object_object_add(answer, key, json_object_new_double(number));
}

static void add_ids(json_object *answer, const char *key, const int32_t *ids, size_t count) {
    json_object *list = json_object_new_array();
    for (size_t i = 0; i < count; i++)
        json_object_array_add(list, json_object_new_int(ids[i]));
    json_object_object_add(answer, key, list);
}

static bool render(const Buffer *payload, json_object *answer, Error *error) {
    Arena arena = {0};
    json_object *request;
    Text text;
    REQUIRE(json_parse(payload->data, payload->length, &request, error));
    arena_keep(&arena, request);
    const Template *template = template_compile(&arena, text_of_json(json_item(request, 0)), error);
    json_object_object_add(answer, "compiled", json_object_new_boolean(template != NULL));
    bool ok = template && template_render(template, json_item(request, 1), payload->length, &arena,
                                          &text, error);
    if (ok)
        add_text(answer, "text", text);
    arena_free(&arena);
    return ok;
}

static bool encode(Tokenizer *tokenizer, const char *command, int context, const Buffer *payload,
                   json_object *answer, Error *error) {
    Encode asked = {.chat = strcmp(command, "raw") != 0, .context = context};
    EncodedPrompt prompt;
    double start = clock_ms();
    if (!tokenizer_encode(tokenizer, asked, payload->data, payload->length, &prompt, error))
        return false;
    add_number(answer, "ms", clock_ms() - start);
    add_number(answer, "count", (double)prompt.count);
    if (strcmp(command, "time") == 0)
        return true;
    add_text(answer, "text", prompt.text);
    add_ids(answer, "ids", prompt.ids, prompt.count);
    add_ids(answer, "snapshots", prompt.encoded.snapshot_positions,
            prompt.encoded.snapshot_positions_count);
    add_number(answer, "abandoned", prompt.encoded.abandoned);
    add_number(answer, "in_reasoning", prompt.encoded.in_reasoning);
    return true;
}

static bool encode_batch(Tokenizer *tokenizer, json_object *request, json_object *answer,
                         Error *error) {
    json_object *texts = json_member(request, "texts");
    EncodeBatch asked = {
        .has_query = json_flag(request, "has_query", false),
        .max_tokens = (int32_t)json_number(request, "max_tokens", 0),
        .max_document_tokens = (int32_t)json_number(request, "max_document_tokens", 0),
        .truncation = (Truncation)json_number(request, "truncation", TRUNCATE_NONE)};
    asked.count = (int32_t)json_count(texts) - 2 * asked.has_query;
    snprintf(asked.prompt_name, sizeof asked.prompt_name, "%s",
             json_text(request, "prompt_name", ""));
    AUTO(buffer_free) Buffer payload = {0}, packed = {0};
    for (size_t i = 0; i < json_count(texts); i++)
        buffer_add(&payload, &(uint32_t){text_of_json(json_item(texts, i)).length},
                   sizeof(uint32_t));
    for (size_t i = 0; i < json_count(texts); i++) {
        Text text = text_of_json(json_item(texts, i));
        buffer_add(&payload, text.bytes, text.length);
    }
    double start = clock_ms();
    if (!tokenizer_encode_batch(tokenizer, &asked, payload.data, payload.length, &packed, error))
        return false;
    add_number(answer, "ms", clock_ms() - start);
    PackedInputs inputs;
    REQUIRE(inputs_unpack(packed.data, packed.length, asked.count, &inputs));
    json_object *list = json_put_array(answer, "inputs");
    for (int i = 0; i < inputs.count; inputs.ids += inputs.headers[i++].length) {
        json_object *input = json_object_new_object();
        add_ids(input, "ids", inputs.ids, (size_t)inputs.headers[i].length);
        add_number(input, "second", inputs.headers[i].second);
        add_number(input, "full_length", inputs.headers[i].full_length);
        json_object_array_add(list, input);
    }
    return true;
}

static void decode(const Vocab *vocabulary, json_object *ids, json_object *answer) {
    AUTO(buffer_free) Buffer text = {0};
    for (size_t i = 0; i < json_count(ids); i++) {
        Text token = vocabulary_token(vocabulary, json_object_get_int(json_item(ids, i)));
        buffer_add(&text, token.bytes, token.length);
    }
    buffer_drop_front(&text, vocabulary->drops_first_space && *buffer_text(&text) == ' ');
    add_text(answer, "text", text_from(buffer_text(&text), text.length, ORIGIN_CLIENT));
}

static json_object *parsed(const Buffer *payload, json_object **out) {
    REQUIRE(json_parse(payload->data, payload->length, out, &(Error){0}));
    return *out;
}

static void describe(const VocabularyInfo *info, json_object *answer) {
    add_number(answer, "count", info->count);
    add_ids(answer, "stop_tokens", info->stop_tokens, info->stop_tokens_count);
    add_number(answer, "temperature", info->defaults.temperature);
    add_number(answer, "top_k", info->defaults.top_k);
    add_number(answer, "top_p", info->defaults.top_p);
    add_number(answer, "call_format", info->call_format);
    add_number(answer, "has_reasoning", info->has_reasoning);
}

static void answer_request(Tokenizer *tokenizer, const char *command, int context,
                           const Buffer *payload) {
    json_object *answer = json_object_new_object();
    AUTO_PUT json_object *request = NULL;
    Error error;
    bool ok = true;
    if (strcmp(command, "render") == 0)
        ok = render(payload, answer, &error);
    else if (!tokenizer)
        ok = error_set(&error, "'%s' needs a model's folder", command);
    else if (strcmp(command, "info") == 0)
        describe(&tokenizer->info, answer);
    else if (strcmp(command, "batch") == 0)
        ok = encode_batch(tokenizer, parsed(payload, &request), answer, &error);
    else if (strcmp(command, "decode") == 0)
        decode(&tokenizer->encoder.vocabulary, parsed(payload, &request), answer);
    else
        ok = encode(tokenizer, command, context, payload, answer, &error);
    if (!ok)
        add_text(answer, "error", text_of(error.text));
    puts(json_object_to_json_string_ext(answer, JSON_C_TO_STRING_PLAIN));
    fflush(stdout);
    json_object_put(answer);
}

int main(int argc, char **argv) {
    Switch reasoning = SWITCH_AUTO;
    if (argc > 2 && strcmp(argv[2], "auto") != 0)
        reasoning = strcmp(argv[2], "on") == 0 ? SWITCH_ON : SWITCH_OFF;
    Tokenizer *tokenizer = NULL;
    Error error;
    if (argc > 1 &&
        !(tokenizer = tokenizer_load(argv[1], argc > 3 ? argv[3] : NULL, reasoning, &error))) {
        fprintf(stderr, "%s\n", error.text);
        return 1;
    }
    Buffer payload = {0};
    for (char line[64], *space; fgets(line, sizeof line, stdin) && (space = strchr(line, ' '));) {
        char *rest;
        size_t bytes = strtoul(space + 1, &rest, 10);
        *space = '\0';
        buffer_truncate(&payload, 0);
        REQUIRE(fread(buffer_extend(&payload, bytes), 1, bytes, stdin) == bytes);
        answer_request(tokenizer, line, (int)strtol(rest, NULL, 10), &payload);
    }
    buffer_free(&payload);
    tokenizer_free(tokenizer);
    return 0;
}
