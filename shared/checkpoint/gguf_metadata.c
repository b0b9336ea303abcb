#include "checkpoint/gguf_metadata.h"

#include <inttypes.h>
#include <string.h>

#include "base/memory.h"

/* Qwen3.6's header has 11 MB and some 50 keys. */
enum { MAX_HEADER_BYTES = 128 << 20, MAX_KEYS = 4096, MAX_KEY_BYTES = 1024, READ_AHEAD = 1 << 16 };

typedef enum { UNSIGNED, SIGNED, REAL, FLAG, STRING, ARRAY } Kind;

/* By GGUF's number for the type. A string's bytes follow a length of this size. */
static const struct {
    Kind kind;
    size_t bytes;
} types[] = {{UNSIGNED, 1}, {SIGNED, 1}, {UNSIGNED, 2}, {SIGNED, 2}, {UNSIGNED, 4},
             {SIGNED, 4},   {REAL, 4},   {FLAG, 1},     {STRING, 8}, {ARRAY, 0},
             {UNSIGNED, 8}, {SIGNED, 8}, {REAL, 8}};

/* Values whose bounds have been checked */

static uint64_t next_bits(GgufArray *array) {
    uint64_t bits = 0;
    memcpy(&bits, array->at, types[array->type].bytes);
    array->at += types[array->type].bytes;
    array->count--;
    return bits;
}

bool gguf_next_integer(GgufArray *array, int64_t *out) {
    Kind kind = types[array->type].kind;
    if (!array->count || (kind != UNSIGNED && kind != SIGNED))
        return false;
    uint64_t bits = next_bits(array), sign = UINT64_C(1) << (8 * types[array->type].bytes - 1);
    *out = (int64_t)(kind == SIGNED ? (bits ^ sign) - sign : MIN(bits, (uint64_t)INT64_MAX));
    return true;
}

bool gguf_next_text(GgufArray *array, const char **text, size_t *length) {
    if (!array->count || types[array->type].kind != STRING)
        return false;
    *length = next_bits(array);
    *text = array->at;
    array->at += *length;
    return true;
}

static json_object *next_json(GgufArray *array) {
    int64_t integer;
    const char *text;
    size_t length;
    if (gguf_next_integer(array, &integer))
        return json_object_new_int64(integer);
    if (gguf_next_text(array, &text, &length))
        return json_object_new_string_len(text, (int)length);
    union {
        uint64_t bits;
        double wide;
        float narrow;
    } value = {next_bits(array)};
    if (types[array->type].kind == FLAG)
        return json_object_new_boolean(value.bits != 0);
    return json_object_new_double(types[array->type].bytes == 4 ? value.narrow : value.wide);
}

static GgufArray array_at(const char *start) {
    uint32_t type;
    uint64_t count;
    memcpy(&type, start, sizeof type);
    memcpy(&count, start + sizeof type, sizeof count);
    return (GgufArray){start + sizeof type + sizeof count, count, type};
}

GgufArray gguf_array(const GgufMetadata *metadata, const char *key) {
    json_object *start = json_member(metadata->arrays, key);
    return start ? array_at(metadata->bytes.data + json_object_get_int64(start)) : (GgufArray){0};
}

void gguf_metadata_free(GgufMetadata *metadata) {
    json_object_put(metadata->values);
    json_object_put(metadata->arrays);
    buffer_free(&metadata->bytes);
}

/* Reading */

/* Moves past `count` items of `size`, reading the file as far as that needs. */
static bool advance(GgufCursor *cursor, uint64_t count, size_t size) {
    Buffer *held = &cursor->metadata->bytes;
    uint64_t file_bytes = cursor->shard->bytes;
    if (count > (file_bytes - cursor->at) / size)
        return error_set(cursor->error, "it runs past the end, so the file is truncated");
    if (count > (MAX_HEADER_BYTES - cursor->at) / size)
        return error_set(cursor->error, "it makes the header longer than %d MiB",
                         MAX_HEADER_BYTES >> 20);
    cursor->at += count * size;
    if (cursor->at <= held->length)
        return true;
    size_t start = held->length, more = MIN(cursor->at + READ_AHEAD, file_bytes) - start;
    return shard_read(cursor->shard, start, more, buffer_extend(held, more), cursor->error);
}

bool gguf_take(GgufCursor *cursor, void *out, size_t bytes) {
    if (!advance(cursor, bytes, 1))
        return false;
    memcpy(out, cursor->metadata->bytes.data + cursor->at - bytes, bytes);
    return true;
}

bool gguf_take_name(GgufCursor *cursor, char *name, size_t size) {
    uint64_t length;
    if (!gguf_take(cursor, &length, sizeof length))
        return false;
    if (length == 0 || length >= size)
        return error_set(cursor->error, "its name has %" PRIu64 " bytes", length);
    if (!gguf_take(cursor, name, length))
        return false;
    name[length] = '\0';
    for (size_t i = 0; i < length; i++)
        if ((uint8_t)name[i] < ' ' || name[i] == 0x7F)
            return error_set(cursor->error, "its name holds a control character");
    return true;
}

static bool take_type(GgufCursor *cursor, uint32_t *type) {
    return gguf_take(cursor, type, sizeof *type) &&
           (*type < COUNT_OF(types) ||
            error_set(cursor->error, "its type, %" PRIu32 ", is unknown", *type));
}

static bool skip_items(GgufCursor *cursor, uint32_t type, uint64_t count) {
    if (types[type].kind == ARRAY)
        return error_set(cursor->error, "arrays of arrays are not supported");
    if (types[type].kind != STRING)
        return advance(cursor, count, types[type].bytes);
    for (uint64_t i = 0, length; i < count; i++)
        if (!gguf_take(cursor, &length, sizeof length) || !advance(cursor, length, 1))
            return false;
    return true;
}

static bool read_array(GgufCursor *cursor, const char *key) {
    GgufMetadata *metadata = cursor->metadata;
    size_t start = cursor->at;
    uint32_t type;
    uint64_t count;
    if (!take_type(cursor, &type) || !gguf_take(cursor, &count, sizeof count) ||
        !skip_items(cursor, type, count))
        return false;
    json_object_object_add(metadata->arrays, key, json_object_new_uint64(start));
    if (count <= GGUF_SHORT_ARRAY) {
        json_object *items = json_object_new_array();
        for (GgufArray array = array_at(metadata->bytes.data + start); array.count;)
            json_object_array_add(items, next_json(&array));
        json_object_object_add(metadata->values, key, items);
    }
    return true;
}

static bool read_value(GgufCursor *cursor, const char *key) {
    GgufMetadata *metadata = cursor->metadata;
    uint32_t type;
    if (json_member(metadata->values, key) || json_member(metadata->arrays, key))
        return error_set(cursor->error, "it is there twice");
    if (!take_type(cursor, &type))
        return false;
    if (types[type].kind == ARRAY)
        return read_array(cursor, key);
    size_t start = cursor->at;
    if (!skip_items(cursor, type, 1))
        return false;
    json_object_object_add(metadata->values, key,
                           next_json(&(GgufArray){metadata->bytes.data + start, 1, type}));
    return true;
}

static bool check_signature(GgufCursor *cursor) {
    char magic[4];
    uint32_t version;
    if (!gguf_take(cursor, magic, sizeof magic) || !gguf_take(cursor, &version, sizeof version))
        return false;
    if (memcmp(magic, "GGUF", sizeof magic) != 0)
        return error_set(cursor->error, "it is not a GGUF file");
    if (version && version % 0x10000 == 0)
        return error_set(cursor->error, "big-endian GGUF files are not supported");
    return version == 2 || version == 3 ||
           error_set(cursor->error, "GGUF version %" PRIu32 " is not supported", version);
}

bool gguf_read_metadata(GgufCursor *cursor, uint64_t *tensor_count) {
    uint64_t count;
    cursor->metadata->values = json_object_new_object();
    cursor->metadata->arrays = json_object_new_object();
    if (!check_signature(cursor) || !gguf_take(cursor, tensor_count, sizeof *tensor_count) ||
        !gguf_take(cursor, &count, sizeof count))
        return false;
    if (count > MAX_KEYS)
        return error_set(cursor->error, "it claims %" PRIu64 " keys, so it is damaged", count);
    for (int i = 0; i < (int)count; i++) {
        char key[MAX_KEY_BYTES];
        if (!gguf_take_name(cursor, key, sizeof key))
            return error_wrap(cursor->error, "key %d of %d", i + 1, (int)count);
        if (!read_value(cursor, key))
            return error_wrap(cursor->error, "key %.128s", key);
    }
    return true;
}
