/* utf8proc decomposes and composes. The marks between are ordered here, because its own sort takes
 * quadratic time on a long run of them. */
#include "nfc.h"

#include <utf8proc.h>

#include "unicode.h"

enum {
    FIRST_MARK_LEAD = 0xCC, /* of U+0300; text below that is normal as it stands */
    CHARACTER_BITS = 21,
    MAX_DECOMPOSITION = 4,
};

static int combining_class(int32_t character) {
    return character < 0x300 ? 0 : utf8proc_get_property(character)->combining_class;
}

static int compare_keys(const void *a, const void *b) {
    uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

/* By class, keeping the order within one. */
static void sort_marks(int32_t *marks, size_t count) {
    uint64_t *keys = xmalloc(count * sizeof *keys);
    for (size_t i = 0; i < count; i++)
        keys[i] = (uint64_t)combining_class(marks[i]) << 56 | (uint64_t)i << CHARACTER_BITS |
                  (uint64_t)marks[i];
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < count; i++)
        marks[i] = (int32_t)(keys[i] & ((1 << CHARACTER_BITS) - 1));
    free(keys);
}

/* Moves the decomposed characters to `out`. */
static void compose(IdList *characters, Buffer *out) {
    if (!characters->count)
        return;
    int32_t *all = characters->ids;
    for (size_t start = 0, end; start < characters->count; start = end + 1) {
        for (end = start; end < characters->count && combining_class(all[end]);)
            end++;
        if (end - start > 1)
            sort_marks(all + start, end - start);
    }
    ptrdiff_t count = utf8proc_normalize_utf32(all, (ptrdiff_t)characters->count,
                                               UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    for (ptrdiff_t i = 0; i < count; i++) {
        uint8_t bytes[4];
        buffer_add(out, bytes, (size_t)utf8proc_encode_char(all[i], bytes));
    }
    characters->count = 0;
}

/* The offset of the first character from U+0300 up, at or after `at`. */
static size_t skip_plain(Text text, size_t at) {
    while (at < text.length && (uint8_t)text.bytes[at] < FIRST_MARK_LEAD)
        at++;
    return at;
}

Text nfc_normalize(Text text, Buffer *storage) {
    size_t done = 0, at = skip_plain(text, 0);
    if (at == text.length)
        return text;
    IdList characters = {0};
    for (; at < text.length; at = skip_plain(text, done)) {
        if (at > done)
            text_previous(text, &at); /* a mark may join the letter before it */
        buffer_add(storage, text.bytes + done, at - done);
        do {
            size_t start = at;
            int32_t character = text_next(text, &at), parts[MAX_DECOMPOSITION];
            if (unicode_is_inert(character)) {
                compose(&characters, storage);
                buffer_add(storage, text.bytes + start, at - start);
                continue;
            }
            ptrdiff_t count = utf8proc_decompose_char(character, parts, MAX_DECOMPOSITION,
                                                      UTF8PROC_DECOMPOSE, NULL);
            REQUIRE(count > 0 && count <= MAX_DECOMPOSITION);
            ids_add(&characters, parts, (size_t)count);
        } while (at < text.length && (uint8_t)text.bytes[at] >= FIRST_MARK_LEAD);
        compose(&characters, storage);
        done = at;
    }
    buffer_add(storage, text.bytes + done, text.length - done);
    ids_free(&characters);
    return text_from(storage->data, storage->length, text.origin);
}
