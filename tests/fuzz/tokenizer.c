/* The input is the payload of an Encode: a chat if it begins with a brace, else raw text. */
#include "services/tokenizer/tokenizer.h"

#include <stdio.h>
#include <unistd.h>

#include "base/file.h"

enum { MERGES = 6, END = 256 + MERGES, COUNT };

/* Each refusal, and the search for the last question, calls for one of the repairs. */
static const char template[] =
    "{% set ns = namespace(query=0) %}{% for m in messages %}"
    "{% if m.role == 'user' and not m.content.startswith('<tool_response>') %}"
    "{% set ns.query = loop.index %}{% endif %}{% endfor %}"
    "{{ raise_exception('No question.') if 'user' not in messages | map(attribute='role') }}"
    "{{ tools | tojson if tools }}"
    "{% for m in messages %}{% if (m.role == 'system' and not loop.first) or "
    "m.tool_calls | length > 1 or (not loop.first and loop.previtem.role == m.role) %}"
    "{{ raise_exception('No.') }}{% endif %}{{ m.role }}:{{ m.content | trim }}"
    "{{ '<think>' ~ m.reasoning_content if m.role == 'assistant' and loop.index > ns.query }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}{% endfor %}<|end|>"
    "{% endfor %}{{ 'assistant:<think>' if add_generation_prompt }}";

static void describe_tokenizer(Buffer *json) {
    static const char *const merges[MERGES][2] = {{"a", "a"}, {"aa", "aa"}, {"b", "a"},
                                                  {"a", "b"}, {"Ġ", "Ġ"},   {"Ã", "©"}};
    buffer_printf(json,
                  "{\"normalizer\": {\"type\": \"NFC\"}, \"pre_tokenizer\": {\"type\": "
                  "\"ByteLevel\"}, \"added_tokens\": [{\"id\": %d, \"content\": \"<|end|>\"}],"
                  "\"model\": {\"vocab\": {",
                  END);
    for (unsigned byte = 0, spare = 256; byte < 256; byte++) {
        bool is_visible = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
        buffer_printf(json, "%s\"\\u%04x\": %u", byte ? "," : "", is_visible ? byte : spare++,
                      byte);
    }
    for (int i = 0; i < MERGES; i++)
        buffer_printf(json, ",\"%s%s\": %d", merges[i][0], merges[i][1], 256 + i);
    buffer_add_text(json, "}, \"merges\": [");
    for (int i = 0; i < MERGES; i++)
        buffer_printf(json, "%s\"%s %s\"", i ? "," : "", merges[i][0], merges[i][1]);
    buffer_add_text(json, "]}}");
}

static Tokenizer *load(void) {
    char folder[] = P_tmpdir "/coppice-fuzz-XXXXXX";
    Buffer json = {0};
    Error error;
    describe_tokenizer(&json);
    const char *files[][2] = {{"tokenizer.json", json.data}, {"chat_template.jinja", template}};
    REQUIRE(mkdtemp(folder));
    for (size_t i = 0; i < COUNT_OF(files); i++)
        REQUIRE(file_write_in(folder, files[i][0], files[i][1], strlen(files[i][1]), &error));
    Tokenizer *tokenizer = tokenizer_load(folder, NULL, SWITCH_AUTO, &error);
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        char *path = xasprintf("%s/%s", folder, files[i][0]);
        unlink(path);
        free(path);
    }
    rmdir(folder);
    buffer_free(&json);
    REQUIRE(tokenizer);
    return tokenizer;
}

/* The ids spell the text, unless normalisation may have changed it. */
static void require_spelling(const Vocab *vocabulary, const EncodedPrompt *prompt) {
    Buffer spelled = {0};
    for (size_t i = 0; i < prompt->count; i++) {
        REQUIRE(prompt->ids[i] >= 0 && prompt->ids[i] < COUNT);
        Text token = vocabulary_token(vocabulary, prompt->ids[i]);
        buffer_add(&spelled, token.bytes, token.length);
    }
    bool is_plain = true;
    for (size_t i = 0; i < prompt->text.length; i++)
        is_plain &= (uint8_t)prompt->text.bytes[i] < 0xCC;
    REQUIRE(!is_plain || text_equal(prompt->text, text_from(buffer_text(&spelled), spelled.length,
                                                            ORIGIN_CLIENT)));
    buffer_free(&spelled);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static Tokenizer *tokenizer;
    if (!tokenizer)
        tokenizer = load();
    Encode asked = {.chat = size && data[0] == '{'};
    EncodedPrompt prompt;
    Error error;
    if (!tokenizer_encode(tokenizer, asked, (const char *)data, size, &prompt, &error)) {
        REQUIRE(asked.chat && !strstr(error.text, "template refuses"));
        return 0;
    }
    require_spelling(&tokenizer->encoder.vocabulary, &prompt);
    const int32_t *snapshots = prompt.encoded.snapshot_positions;
    for (size_t i = 0; i < prompt.encoded.snapshot_positions_count; i++)
        REQUIRE(snapshots[i] > (i ? snapshots[i - 1] : 0) && (size_t)snapshots[i] < prompt.count);
    return 0;
}
