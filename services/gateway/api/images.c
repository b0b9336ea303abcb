/* A request's images, from the parts of any dialect to files with a hash and a size. Only headers
 * are read here: pixels are for a prefill worker. */
#include <openssl/sha.h>
#include <strings.h>

#include "conversation.h"
#include "image/image.h"

#define SEND_BYTES "send the file's bytes in base64, or as a data URL (data:image/png;base64,...)"

/* Base64, as people make it: in either alphabet, with or without padding and line breaks. */

enum { DIGIT = 64, SKIPPED = 128 };

#define AT(character, value) [character] = DIGIT | (value)
#define RUN2(c, v) AT(c, v), AT((c) + 1, (v) + 1)
#define RUN8(c, v)                                                                                 \
    RUN2(c, v), RUN2((c) + 2, (v) + 2), RUN2((c) + 4, (v) + 4), RUN2((c) + 6, (v) + 6)
#define LETTERS(c, v)                                                                              \
    RUN8(c, v), RUN8((c) + 8, (v) + 8), RUN8((c) + 16, (v) + 16), RUN2((c) + 24, (v) + 24)

static const uint8_t kinds[256] = {LETTERS('A', 0),  LETTERS('a', 26), RUN8('0', 52),
                                   RUN2('8', 60),    AT('+', 62),      AT('-', 62),
                                   AT('/', 63),      AT('_', 63),      [' '] = SKIPPED,
                                   ['\t'] = SKIPPED, ['\r'] = SKIPPED, ['\n'] = SKIPPED};

static bool decode_base64(Span text, Buffer *out) {
    const uint8_t *in = (const uint8_t *)text.data, *end = in + text.length;
    while (end > in && (end[-1] == '=' || kinds[end[-1]] == SKIPPED))
        end--;
    char *next = buffer_extend(out, text.length / 4 * 3 + 2);
    for (uint32_t bits = 0, held = 0; in < end; in++) {
        for (; !held && end - in > 4; in += 4) {
            uint32_t a = kinds[in[0]], b = kinds[in[1]], c = kinds[in[2]], d = kinds[in[3]];
            if (!(a & b & c & d & DIGIT))
                break;
            bits = (a ^ DIGIT) << 18 | (b ^ DIGIT) << 12 | (c ^ DIGIT) << 6 | (d ^ DIGIT);
            *next++ = (char)(bits >> 16), *next++ = (char)(bits >> 8), *next++ = (char)bits;
        }
        if (!kinds[*in])
            return false;
        if (kinds[*in] == SKIPPED)
            continue;
        bits = bits << 6 | (kinds[*in] ^ DIGIT);
        if ((held += 6) >= 8)
            *next++ = (char)(bits >> (held -= 8));
    }
    buffer_truncate(out, (size_t)(next - out->data));
    return true;
}

/* Parts */

/* The string that holds the image, in the manner of OpenAI, Anthropic, MCP, LangChain or Ollama. */
static Span find_source(json_object *part) {
    static const char *const holders[] = {"image_url", "source", "image", "data", "base64", "url"};
    Span found = span_of_json(part);
    for (size_t i = 0; i < COUNT_OF(holders) && !found.length; i++)
        if (json_member(part, holders[i]))
            found = find_source(json_member(part, holders[i]));
    return found;
}

/* The media type is often wrong, so the bytes decide. */
static bool read_file(Field part, Buffer *file, ImageHeader *header) {
    Span text = find_source(part.value);
    while (text.length && is_blank(*text.data))
        text.data++, text.length--;
    bool is_data_url = text.length && strncasecmp(text.data, "data:", strlen("data:")) == 0;
    if (is_data_url) {
        const char *comma = memchr(text.data, ',', text.length);
        size_t head = comma ? (size_t)(comma - text.data) : 0, tag = strlen(";base64");
        if (head < tag || strncasecmp(comma - tag, ";base64", tag) != 0) {
            field_invalid(part, "is a data URL that is not in base64; " SEND_BYTES);
            return false;
        }
        text = (Span){comma + 1, text.length - head - 1};
    }
    Error error;
    bool is_base64 = decode_base64(text, file);
    if (is_base64 && image_read_header(file->data, file->length, header, &error))
        return true;
    if (!is_data_url && (!is_base64 || !text.length))
        field_invalid(part, "does not hold its image, and this server fetches no URL and reads no "
                            "file; " SEND_BYTES);
    else if (!is_base64)
        field_invalid(part, "is a data URL whose base64 is not valid");
    else /* a path without a dot is base64 too */
        field_invalid(part, IMAGE_UNREADABLE "%s%s", error.text,
                      !is_data_url && text.length < 256 ? "; " SEND_BYTES : "");
    return false;
}

int images_add(RequestImages *images, Field part) {
    if (images->count == MAX_IMAGES)
        field_invalid(part, "is one image too many: a request may have %d", MAX_IMAGES);
    ImageFile file = {0};
    ImageHeader header;
    if (!field_ok(part) || !read_file(part, &file.bytes, &header)) {
        buffer_free(&file.bytes);
        return -1;
    }
    snprintf(file.place, sizeof file.place, "%s", part.path);
    PromptImage image = {.number = images->count, .width = header.width, .height = header.height};
    SHA256((const uint8_t *)file.bytes.data, file.bytes.length, image.hash.bytes);
    images->items = array_grow(images->items, (size_t)images->count, sizeof image);
    images->files = array_grow(images->files, (size_t)images->count, sizeof file);
    images->items[images->count] = image;
    images->files[images->count] = file;
    return images->count++;
}

void images_add_salt(RequestImages *images, Span salt) {
    for (int i = 0; salt.length && i < images->count; i++) {
        ImageHash *hash = &images->items[i].hash;
        uint8_t both[sizeof *hash + MAX_SALT_BYTES];
        memcpy(mempcpy(both, hash, sizeof *hash), salt.data, salt.length);
        SHA256(both, sizeof *hash + salt.length, hash->bytes);
    }
}
