/* coppice-tokenizer: turns chats and text into token ids, and gives out the id -> bytes table. */
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "checkpoint/hub_cache.h"
#include "service/service.h"
#include "tokenizer.h"

typedef struct {
    Service *service;
    Tokenizer *tokenizer;
} TokenizerService;

static void send_vocabulary(const TokenizerService *server, uint64_t request) {
    Envelope answer = {.request = request,
                       .which_body = Envelope_vocabulary_tag,
                       .vocabulary = server->tokenizer->info};
    AUTO(buffer_free) Buffer table = {0};
    tokenizer_write_table(server->tokenizer, &table);
    bus_send(server->service->gateway, 0, &answer, table.data, table.length);
}

static void send_encoding(const TokenizerService *server, const Message *message) {
    const Envelope *asked = message->envelope;
    Bus *gateway = server->service->gateway;
    double start = clock_ms();
    EncodedPrompt prompt;
    Error error;
    if (!tokenizer_encode_images(server->tokenizer, asked->encode, message->payload,
                                 message_body_bytes(message), message_images(message), &prompt,
                                 &error)) {
        bus_send_failure(gateway, 0, asked->request, true, &error);
        return;
    }
    Envelope answer = {
        .request = asked->request, .which_body = Envelope_encoded_tag, .encoded = prompt.encoded};
    answer.image_count = prompt.images.count;
    answer.image_bytes = prompt.images.count * (int32_t)sizeof(PromptImage);
    AUTO(buffer_free) Buffer payload = {0};
    buffer_add(&payload, prompt.ids, prompt.count * sizeof *prompt.ids);
    buffer_add(&payload, prompt.images.items, (size_t)answer.image_bytes);
    bus_send(gateway, 0, &answer, payload.data, payload.length);
    log_debug("%zu bytes became %zu tokens in %.2f ms", message->payload_bytes, prompt.count,
              clock_ms() - start);
}

static void send_batch(const TokenizerService *server, const Message *message) {
    const Envelope *asked = message->envelope;
    Bus *gateway = server->service->gateway;
    AUTO(buffer_free) Buffer inputs = {0};
    Envelope answer = {.request = asked->request, .which_body = Envelope_encoded_batch_tag};
    Error error;
    if (tokenizer_encode_batch(server->tokenizer, &asked->encode_batch, message->payload,
                               message->payload_bytes, &inputs, &error))
        bus_send(gateway, 0, &answer, inputs.data, inputs.length);
    else
        bus_send_failure(gateway, 0, asked->request, true, &error);
}

static void on_message(void *context, const Message *message) {
    const Envelope *envelope = message->envelope;
    if (envelope->which_body == Envelope_encode_tag)
        send_encoding(context, message);
    else if (envelope->which_body == Envelope_encode_batch_tag)
        send_batch(context, message);
    else if (envelope->which_body == Envelope_ask_vocabulary_tag)
        send_vocabulary(context, envelope->request);
}

static void log_summary(const Tokenizer *tokenizer, double load_ms) {
    log_debug("loaded %d tokens in %.0f ms", tokenizer->info.count, load_ms);
    if (tokenizer->task != TASK_GENERATE)
        return;
    if (!tokenizer->plain.compiled)
        log_warning("the model has no chat template, so it serves only /v1/completions");
    else if (tokenizer_tool_template(tokenizer)->call_format == CALL_FORMAT_NONE)
        log_info("the chat template has no tool calls that Coppice reads, so tools get the "
                 "built-in prompt");
}

static bool serve(Service *service, Error *error) {
    double start = clock_ms();
    char *folder = checkpoint_locate(service->options.model, service->options.revision, error);
    if (!folder)
        return false;
    const Options *options = &service->options;
    TokenizerService server = {
        service, tokenizer_load(folder, options->chat_template, options->reasoning, error)};
    free(folder);
    if (!server.tokenizer)
        return false;
    log_summary(server.tokenizer, clock_ms() - start);
    bool joined = service_join(service, on_message, &server, error);
    if (joined)
        service_run(service);
    tokenizer_free(server.tokenizer);
    return joined;
}

int main(int argc, char **argv) {
    if (argc != 3 || strcmp(argv[1], CHECK_ARGUMENT) != 0)
        return service_main(ROLE_TOKENIZER, argc, argv, serve);
    Error error;
    if (tokenizer_check_vocabulary(argv[2], &error))
        return 0;
    fputs(error.text, stdout);
    return 1;
}
