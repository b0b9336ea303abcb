#include "keys.h"

#include <openssl/evp.h>
#include <stdio.h>
#include <string.h>

#include "backend/batch.h"
#include "base/memory.h"

static const char hex_digits[] = "0123456789abcdef";

Digest digest_of(Digest parent, const void *data, size_t bytes) {
    unsigned char sum[EVP_MAX_MD_SIZE];
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    REQUIRE(context && EVP_DigestInit_ex(context, EVP_sha256(), NULL) &&
            EVP_DigestUpdate(context, &parent, sizeof parent) &&
            EVP_DigestUpdate(context, data, bytes) && EVP_DigestFinal_ex(context, sum, NULL));
    EVP_MD_CTX_free(context);
    Digest digest;
    memcpy(&digest, sum, sizeof digest);
    return digest;
}

int key_compare(const Key *a, const Key *b) {
    return memcmp(a, b, sizeof *a);
}

Key key_of_start(Digest identity, const char *salt) {
    return (Key){.page = digest_of(identity, salt, strlen(salt))};
}

Key key_of_page(const Key *previous, const int32_t *ids) {
    return (Key){.page = digest_of(previous->page, ids, PAGE_TOKENS * sizeof *ids)};
}

Key key_of_state(const Key *page, const int32_t *tail_ids, int tail) {
    return (Key){page->page, true, (uint8_t)tail,
                 digest_of(page->page, tail_ids, tail * sizeof *tail_ids)};
}

FileName key_file_name(const Key *key) {
    FileName name;
    char *next = name.text;
    for (size_t i = 0; i < (key->is_state ? sizeof *key : sizeof key->page); i++) {
        uint8_t byte = ((const uint8_t *)key)[i];
        *next++ = hex_digits[byte >> 4];
        *next++ = hex_digits[byte & 15];
    }
    snprintf(next, name.text + sizeof name.text - next, key->is_state ? ".state" : ".page");
    return name;
}

bool key_parse(const char *name, Key *key) {
    *key = (Key){0};
    size_t digits = MIN(strspn(name, hex_digits), 2 * sizeof *key);
    for (size_t i = 0; i < digits; i++) {
        uint8_t *byte = (uint8_t *)key + i / 2;
        *byte = (uint8_t)(*byte << 4 | (strchr(hex_digits, name[i]) - hex_digits));
    }
    return key->tail < PAGE_TOKENS && strcmp(name, key_file_name(key).text) == 0;
}
