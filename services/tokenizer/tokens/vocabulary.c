#include "vocabulary.h"

#include <ctype.h>
#include <xxhash.h>

enum { ALPHABET_END = 0x100 + 68 };

const char *const special_token_names[] = {"bos_token", "eos_token", "unk_token",  "pad_token",
                                           "sep_token", "cls_token", "mask_token", NULL};

json_object *token_content(json_object *setting) {
    return json_object_is_type(setting, json_type_string)
               ? setting
               : json_typed(setting, "content", json_type_string);
}

Text vocabulary_token(const Vocab *vocabulary, int32_t id) {
    const uint32_t *offset = &vocabulary->offsets[id];
    return text_from(vocabulary->bytes + offset[0], offset[1] - offset[0], ORIGIN_TRUSTED);
}

static int32_t *token_slot(const Vocab *vocabulary, Text bytes) {
    for (size_t at = XXH3_64bits(bytes.bytes, bytes.length);; at++) {
        int32_t *slot = &vocabulary->token_slots[at & vocabulary->slot_mask];
        if (*slot < 0 || text_equal(vocabulary_token(vocabulary, *slot), bytes))
            return slot;
    }
}

static int32_t *merge_slot(const Vocab *vocabulary, int32_t left, int32_t right) {
    uint64_t pair = (uint64_t)left << 24 | (uint64_t)right;
    for (size_t at = pair * 0x9E3779B97F4A7C15ULL >> 40;; at++) {
        int32_t *slot = &vocabulary->merge_slots[at & vocabulary->slot_mask];
        if (*slot < 0 ||
            (vocabulary->merges[*slot].left == left && vocabulary->merges[*slot].right == right))
            return slot;
    }
}

int32_t vocabulary_find(const Vocab *vocabulary, Text bytes) {
    return *token_slot(vocabulary, bytes);
}

int32_t vocabulary_merge_rank(const Vocab *vocabulary, int32_t left, int32_t right) {
    return *merge_slot(vocabulary, left, right);
}

int32_t vocabulary_find_added(const Vocab *vocabulary, Text content) {
    for (size_t i = 0; i < vocabulary->added_count; i++)
        if (text_equal(vocabulary->added[i].content, content))
            return vocabulary->added[i].id;
    return -1;
}

/* Loading */

/* The file spells each byte as a visible character: itself, or the next from U+0100 on. */
static int byte_of_character(int32_t character) {
    if (character < 0x100)
        return (character > 0x20 && character < 0x7F) || (character > 0xA0 && character != 0xAD)
                   ? character
                   : -1;
    int hidden = character - 0x100;
    return character >= ALPHABET_END ? -1
           : hidden <= 0x20          ? hidden
           : hidden < 0x43           ? hidden - 0x21 + 0x7F
                                     : 0xAD;
}

/* The byte of a token such as <0x0A>, or -1. */
static int fallback_byte(const Vocab *vocabulary, Text spelling) {
    bool is_byte = vocabulary->byte_fallback && spelling.length == 6 &&
                   text_starts_with(spelling, text_of("<0x")) &&
                   isxdigit((uint8_t)spelling.bytes[3]) && isxdigit((uint8_t)spelling.bytes[4]) &&
                   spelling.bytes[5] == '>';
    return is_byte ? (int)strtol(spelling.bytes + 3, NULL, 16) : -1;
}

void add_without_marks(Buffer *out, Text text) {
    for (size_t start = 0, end; start < text.length; start = end + strlen(SPACE_MARK)) {
        end = text_until(text, SPACE_MARK, start);
        buffer_add(out, text.bytes + start, end - start);
        buffer_add_text(out, end < text.length ? " " : "");
    }
}

/* Appends the bytes that a token's spelling stands for. False, adding none, if it has a character
 * that the splitting never leaves. */
static bool add_spelled_bytes(const Vocab *vocabulary, Buffer *out, Text spelling) {
    if (vocabulary->byte_fallback) {
        bool has_space = text_has(spelling, " ");
        add_without_marks(out, has_space ? text_of("") : spelling);
        return !has_space;
    }
    size_t start = out->length, count = 0;
    char *bytes = buffer_extend(out, spelling.length);
    for (size_t at = 0; at < spelling.length;) {
        int byte = byte_of_character(text_next(spelling, &at));
        if (byte < 0) {
            buffer_truncate(out, start);
            return false;
        }
        bytes[count++] = (char)byte;
    }
    buffer_truncate(out, start + count);
    return true;
}

/* Old files don't give the type. */
static bool read_kind(json_object *model, VocabKind *kind, Error *error) {
    static const char *const names[] = {
        [VOCAB_BPE] = "BPE", [VOCAB_WORDPIECE] = "WordPiece", [VOCAB_UNIGRAM] = "Unigram"};
    VocabKind likely = json_typed(model, "vocab", json_type_array)      ? VOCAB_UNIGRAM
                       : json_member(model, "max_input_chars_per_word") ? VOCAB_WORDPIECE
                                                                        : VOCAB_BPE;
    const char *type = json_text(model, "type", names[likely]);
    for (*kind = 0; *kind < COUNT_OF(names); ++*kind)
        if (strcmp(type, names[*kind]) == 0)
            return true;
    return error_set(
        error, "the model type '%.200s' is not supported, only BPE, WordPiece and Unigram", type);
}

static bool check_model(json_object *model, VocabKind kind, Error *error) {
    json_object *vocab = json_member(model, "vocab");
    if (!json_check_types(model, json_type_boolean,
                          KEYS("byte_fallback", "byte_level", "ignore_merges"), error))
        return false;
    if (kind != VOCAB_BPE && json_flag(model, "byte_fallback", false))
        return error_set(error, "model.byte_fallback is supported only in a BPE");
    if (kind == VOCAB_UNIGRAM)
        return (json_count(vocab) && json_count(vocab) <= MAX_TOKENS) ||
               error_set(error, "Unigram needs a list of 1 to %d tokens as model.vocab",
                         MAX_TOKENS);
    if (kind == VOCAB_WORDPIECE)
        return json_member_count(vocab) ||
               error_set(error, "WordPiece needs a mapping of tokens as model.vocab");
    for (const char *const *key =
             KEYS("dropout", "continuing_subword_prefix", "end_of_word_suffix");
         *key; key++)
        if (json_is_true(json_member(model, *key)))
            return error_set(error, "model.%s is not supported", *key);
    if (!json_typed(model, "vocab", json_type_object) ||
        !json_typed(model, "merges", json_type_array))
        return error_set(error, "expected model.vocab and model.merges");
    if (!json_member_count(json_member(model, "vocab")))
        return error_set(error, "model.vocab is empty");
    return json_count(json_member(model, "merges")) < MAX_TOKENS ||
           error_set(error, "there are too many merges");
}

/* -1 for what is no integer. */
static int64_t id_of(json_object *id) {
    return json_object_is_type(id, json_type_int) ? json_object_get_int64(id) : -1;
}

/* A Unigram's tokens are a list, with their scores, and the others' a mapping to their ids. */
static Text listed_spelling(json_object *vocab, size_t id) {
    return text_of_json(json_item(json_item(vocab, id), 0));
}

Text *vocabulary_spellings(const Vocab *vocabulary, json_object *vocab) {
    Text *spellings = xcalloc((size_t)vocabulary->count, sizeof *spellings);
    for (size_t id = 0; id < json_count(vocab); id++)
        spellings[id] = listed_spelling(vocab, id);
    if (json_member_count(vocab)) {
        json_object_object_foreach(vocab, spelling, id) {
            spellings[id_of(id)] = text_of(spelling);
        }
    }
    return spellings;
}

static bool count_id(Vocab *vocabulary, int64_t id, Text token, Error *error) {
    if (id < 0 || id >= MAX_TOKENS)
        return error_set(error, "the token '%.*s' has no id from 0 to %d", TEXT_SHOWN(token),
                         MAX_TOKENS - 1);
    vocabulary->count = MAX(vocabulary->count, (int32_t)id + 1);
    return true;
}

static bool is_space_or_mark(int32_t character) {
    return is_unicode_space(character) || character == 0x2581;
}

/* A later mention of a token replaces its options, and must not give its id to another. */
static bool add_token(Vocab *vocabulary, Text content, int64_t id, bool special,
                      json_object *options, Error *error) {
    int32_t known = vocabulary_find_added(vocabulary, content);
    id = known >= 0 ? known : id;
    if (!count_id(vocabulary, id, content, error))
        return false;
    if (!content.length)
        return true;
    AddedToken *token = vocabulary->added, *end = token + vocabulary->added_count;
    while (token < end && token->id != id)
        token++;
    if (token < end && known < 0)
        return error_set(error, "the added tokens '%.*s' and '%.*s' both have the id %d",
                         TEXT_SHOWN(token->content), TEXT_SHOWN(content), token->id);
    vocabulary->added_count += token == end;
    *token = (AddedToken){
        .content = content,
        .id = (int32_t)id,
        .special = special,
        .control =
            special || text_trim(content, TRIM_BOTH,
                                 vocabulary->byte_fallback ? is_space_or_mark : is_unicode_space)
                           .length,
        .normalized = json_flag(options, "normalized", !special),
        .takes_space = (json_flag(options, "lstrip", false) ? TRIM_START : 0) |
                       (json_flag(options, "rstrip", false) ? TRIM_END : 0),
    };
    return true;
}

static bool add_entry(Vocab *vocabulary, json_object *entry, int64_t id, Error *error) {
    json_object *given = json_typed(entry, "content", json_type_string);
    Text content = text_of_json(given);
    if (!given)
        return error_set(error, "an added token has no content");
    if (!json_check_types(entry, json_type_boolean,
                          KEYS("special", "normalized", "lstrip", "rstrip", "single_word"), error))
        return error_wrap(error, "the added token '%.*s'", TEXT_SHOWN(content));
    if (json_flag(entry, "single_word", false))
        return error_set(error, "single_word, on the added token '%.*s', is not supported",
                         TEXT_SHOWN(content));
    return add_token(vocabulary, content, id, json_flag(entry, "special", false), entry, error);
}

/* As in transformers, an ordinary token that the config names as special becomes an added one. */
static bool promote(Vocab *vocabulary, json_object *setting, json_object *vocab, Error *error) {
    Text content = text_of_json(token_content(setting));
    if (!content.length || vocabulary_find_added(vocabulary, content) >= 0)
        return true;
    int64_t id = id_of(json_member(vocab, content.bytes));
    for (size_t i = 0; id < 0 && i < json_count(vocab); i++)
        id = text_equal(listed_spelling(vocab, i), content) ? (int64_t)i : -1;
    return id < 0 || add_token(vocabulary, content, id, true, NULL, error);
}

static bool load_added(Vocab *vocabulary, Arena *arena, json_object *file, json_object *config,
                       Error *error) {
    json_object *listed = json_member(file, "added_tokens"),
                *by_id = json_member(config, "added_tokens_decoder");
    json_object *by_content = json_typed(config, ADDED_TOKENS_FILE, json_type_object);
    json_object *extra = json_member(config, "extra_special_tokens");
    if (!json_count(extra))
        extra = json_member(config, "additional_special_tokens");
    if (!json_check_types(file, json_type_array, KEYS("added_tokens"), error))
        return false;
    size_t configured = json_member_count(by_id) + json_member_count(by_content);
    if (MAX(MAX(json_count(listed), configured), json_count(extra)) > MAX_ADDED_TOKENS)
        return error_set(error, "there are too many added tokens");
    size_t most =
        json_count(listed) + configured + json_count(extra) + COUNT_OF(special_token_names);
    vocabulary->added = arena_take(arena, most * sizeof(AddedToken));
    for (size_t i = 0; i < json_count(listed); i++)
        if (!add_entry(vocabulary, json_item(listed, i),
                       id_of(json_member(json_item(listed, i), "id")), error))
            return false;
    if (by_id) {
        json_object_object_foreach(by_id, key, entry) {
            bool is_number = *key && !key[strspn(key, "0123456789")];
            if (!add_entry(vocabulary, entry, is_number ? strtoll(key, NULL, 10) : -1, error))
                return error_wrap(error, "with added_tokens_decoder of tokenizer_config.json");
        }
    }
    if (by_content) {
        json_object_object_foreach(by_content, content, id) {
            if (vocabulary_find_added(vocabulary, text_of(content)) < 0 &&
                !add_token(vocabulary, text_of(content), id_of(id), false, NULL, error))
                return error_wrap(error, "with " ADDED_TOKENS_FILE);
        }
    }
    json_object *vocab = json_member(json_member(file, "model"), "vocab");
    bool ok = true;
    for (const char *const *name = special_token_names; ok && *name; name++)
        ok = promote(vocabulary, json_member(config, *name), vocab, error);
    for (size_t i = 0; ok && i < json_count(extra); i++)
        ok = promote(vocabulary, json_item(extra, i), vocab, error);
    for (size_t i = 0; i < vocabulary->added_count; i++) {
        Text *content = &vocabulary->added[i].content;
        *content = text_from(text_terminated(arena, *content), content->length, ORIGIN_TRUSTED);
    }
    return ok;
}

static int32_t *empty_slots(const Vocab *vocabulary, Arena *arena) {
    size_t bytes = (vocabulary->slot_mask + 1) * sizeof(int32_t);
    return memset(arena_take(arena, bytes), 0xFF, bytes);
}

typedef struct {
    Text spelling; /* in model.vocab; NULL bytes for none */
    AddedToken *added;
} TokenSource;

/* Control tokens stay out of the index, and so out of the merges: BPE never yields one. */
static void store_tokens(Vocab *vocabulary, Arena *arena, const Text *spellings, int32_t count) {
    AUTO_FREE TokenSource *sources = xcalloc((size_t)vocabulary->count, sizeof *sources);
    for (int32_t id = 0; id < count; id++)
        sources[id].spelling = spellings[id];
    for (size_t i = 0; i < vocabulary->added_count; i++)
        sources[vocabulary->added[i].id].added = &vocabulary->added[i];

    Buffer bytes = {0};
    vocabulary->offsets = arena_zeroed(arena, (size_t)vocabulary->count + 1, sizeof(uint32_t));
    for (int32_t id = 0; id < vocabulary->count; id++) {
        TokenSource *source = &sources[id];
        Text literal = source->added            ? source->added->content
                       : source->spelling.bytes ? source->spelling
                                                : text_of("");
        int byte = fallback_byte(vocabulary, literal);
        bool is_literal = source->added && (source->added->control || !vocabulary->byte_fallback);
        if (byte >= 0 && !source->added) {
            buffer_add_byte(&bytes, (char)byte);
            vocabulary->byte_tokens[byte] = id;
            source->spelling.bytes = NULL;
        } else if (is_literal || !add_spelled_bytes(vocabulary, &bytes, literal)) {
            buffer_add(&bytes, literal.bytes, literal.length);
            if (!is_literal || source->added->control)
                source->spelling.bytes = NULL;
        }
        vocabulary->offsets[id + 1] = (uint32_t)bytes.length;
    }
    vocabulary->bytes = arena_copy(arena, bytes.data, bytes.length);
    buffer_free(&bytes);

    vocabulary->token_slots = empty_slots(vocabulary, arena);
    for (int32_t id = 0; id < vocabulary->count; id++)
        if (sources[id].spelling.bytes)
            *token_slot(vocabulary, vocabulary_token(vocabulary, id)) = id;
}

/* What a WordPiece decoder's `cleanup` puts no space before. */
static bool joins_previous(Text token) {
    for (const char *const *start = KEYS(".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re");
         *start; start++)
        if (text_starts_with(token, text_of(*start)))
            return true;
    return false;
}

/* A WordPiece or Unigram token stands for what the decoder makes of it in the middle of a text.
 * Without a decoder, tokens are joined by spaces. */
static bool store_decoded(Vocab *vocabulary, Arena *arena, json_object *vocab, json_object *decoder,
                          Error *error) {
    const char *type = json_text(decoder, "type", "");
    bool has_marks = strcmp(type, "Metaspace") == 0;
    if (decoder && !has_marks && strcmp(type, "WordPiece") != 0)
        return error_set(error, "the decoder '%.200s' is not supported", type);
    if (has_marks && !json_is(json_member(decoder, "replacement"), SPACE_MARK))
        return error_set(error, "the Metaspace decoder's replacement must be U+2581");
    Text prefix = text_of(json_text(decoder, "prefix", "##"));
    bool cleans = decoder && json_flag(decoder, "cleanup", true);
    vocabulary->drops_first_space = !json_is(json_member(decoder, "prepend_scheme"), "never");

    AUTO_FREE Text *spellings = vocabulary_spellings(vocabulary, vocab);
    for (size_t i = 0; i < vocabulary->added_count; i++)
        spellings[vocabulary->added[i].id] = vocabulary->added[i].content;
    AUTO(buffer_free) Buffer bytes = {0};
    vocabulary->offsets = arena_zeroed(arena, (size_t)vocabulary->count + 1, sizeof(uint32_t));
    for (int32_t id = 0; id < vocabulary->count; id++) {
        Text token = spellings[id];
        if (has_marks) {
            add_without_marks(&bytes, token);
        } else if (token.length) {
            size_t skipped = decoder && text_starts_with(token, prefix) ? prefix.length : 0;
            buffer_add_text(&bytes, skipped || (cleans && joins_previous(token)) ? "" : " ");
            buffer_add(&bytes, token.bytes + skipped, token.length - skipped);
        }
        vocabulary->offsets[id + 1] = (uint32_t)bytes.length;
    }
    vocabulary->bytes = arena_copy(arena, bytes.data, bytes.length);
    return true;
}

/* In one form or the other. */
typedef struct {
    json_object *json;
    const Text *texts;
    int32_t count;
} MergeList;

/* A merge is "left right" or ["left", "right"]. */
static bool merge_halves(const MergeList *list, int32_t rank, Text *left, Text *right) {
    json_object *merge = json_item(list->json, (size_t)rank);
    Text whole = list->texts ? list->texts[rank] : text_of_json(merge);
    size_t space = text_until(whole, " ", 0);
    bool is_pair = json_count(merge) == 2;
    *left = is_pair ? text_of_json(json_item(merge, 0)) : text_slice(whole, 0, space);
    *right = is_pair ? text_of_json(json_item(merge, 1))
                     : text_slice(whole, MIN(space + 1, whole.length), whole.length);
    return left->length && right->length;
}

static bool load_merge(Vocab *vocabulary, const MergeList *list, int32_t rank, Buffer *joined) {
    Text left, right;
    buffer_truncate(joined, 0);
    if (!merge_halves(list, rank, &left, &right) || !add_spelled_bytes(vocabulary, joined, left))
        return false;
    size_t middle = joined->length;
    if (!add_spelled_bytes(vocabulary, joined, right))
        return false;
    Text whole = text_from(joined->data, joined->length, ORIGIN_TRUSTED);
    Text parts[] = {text_slice(whole, 0, middle), text_slice(whole, middle, whole.length), whole};
    int32_t ids[COUNT_OF(parts)];
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        if ((ids[i] = vocabulary_find(vocabulary, parts[i])) < 0)
            return vocabulary_find_added(vocabulary, parts[i]) >= 0;
    vocabulary->merges[rank] = (Merge){ids[0], ids[1], ids[2]};
    *merge_slot(vocabulary, ids[0], ids[1]) = rank;
    return true;
}

static bool load_merges(Vocab *vocabulary, Arena *arena, const MergeList *list, Error *error) {
    vocabulary->merges = arena_zeroed(arena, (size_t)list->count, sizeof(Merge));
    vocabulary->merge_slots = empty_slots(vocabulary, arena);
    AUTO(buffer_free) Buffer joined = {0};
    for (int32_t rank = 0; rank < list->count; rank++)
        if (!load_merge(vocabulary, list, rank, &joined))
            return error_set(error, "merge %d does not join two tokens into a third", rank);
    return true;
}

bool vocabulary_load(Vocab *vocabulary, Arena *arena, json_object *file, const BpeLists *lists,
                     json_object *config, Error *error) {
    json_object *model = json_member(file, "model");
    json_object *vocab = json_member(model, "vocab"), *merges = json_member(model, "merges");
    *vocabulary = (Vocab){.ignore_merges = json_flag(model, "ignore_merges", false),
                          .byte_fallback = json_flag(model, "byte_fallback", false)};
    memset(vocabulary->byte_tokens, 0xFF, sizeof vocabulary->byte_tokens);
    if (!lists && (!read_kind(model, &vocabulary->kind, error) ||
                   !check_model(model, vocabulary->kind, error)))
        return false;
    vocabulary->count = lists ? lists->count : (int32_t)json_count(vocab);
    if (json_member_count(vocab)) {
        json_object_object_foreach(vocab, spelling, id) {
            if (!count_id(vocabulary, id_of(id), text_of(spelling), error))
                return false;
        }
    }
    if (!load_added(vocabulary, arena, file, config, error))
        return false;
    if (vocabulary->kind != VOCAB_BPE)
        return store_decoded(vocabulary, arena, vocab, json_member(file, "decoder"), error);
    MergeList list = lists ? (MergeList){NULL, lists->merges, lists->merge_count}
                           : (MergeList){merges, NULL, (int32_t)json_count(merges)};
    size_t tokens = lists ? (size_t)lists->count : json_member_count(vocab);
    while (vocabulary->slot_mask < 2 * MAX(tokens, (size_t)list.count))
        vocabulary->slot_mask = 2 * vocabulary->slot_mask + 1;
    AUTO_FREE Text *spellings = lists ? NULL : vocabulary_spellings(vocabulary, vocab);
    store_tokens(vocabulary, arena, spellings ?: lists->spellings,
                 lists ? lists->count : vocabulary->count);

    for (int byte = 0; byte < 256; byte++) {
        Text single = text_from(&(char){(char)byte}, 1, ORIGIN_TRUSTED);
        if (!vocabulary->byte_fallback)
            vocabulary->byte_tokens[byte] = vocabulary_find(vocabulary, single);
        else if (vocabulary->byte_tokens[byte] < 0 && vocabulary_find(vocabulary, single) < 0)
            return error_set(error, "model.byte_fallback needs the token <0x%02X>", (unsigned)byte);
        if (!vocabulary->byte_fallback && vocabulary->byte_tokens[byte] < 0 &&
            json_is_true(json_member(model, "unk_token")))
            return error_set(error, "model.unk_token is not supported, and byte 0x%02X needs it",
                             (unsigned)byte);
    }
    return load_merges(vocabulary, arena, &list, error);
}

/* Finding added tokens in a text */

struct TrieNode {
    char byte;
    const AddedToken *token; /* that ends here */
    TrieNode *child, *sibling;
};

void added_insert(AddedFinder *finder, Arena *arena, AddedToken token) {
    TrieNode **link = &finder->roots[(uint8_t)token.content.bytes[0]];
    finder->count++;
    for (size_t i = 0; i < token.content.length; i++, link = &(*link)->child) {
        char byte = token.content.bytes[i];
        while (*link && (*link)->byte != byte)
            link = &(*link)->sibling;
        if (!*link)
            *link = arena_copy(arena, &(TrieNode){.byte = byte}, sizeof(TrieNode));
        if (i + 1 == token.content.length)
            (*link)->token = arena_copy(arena, &token, sizeof token);
    }
}

static const AddedToken *longest_at(const TrieNode *node, Text text, size_t start) {
    const AddedToken *longest = NULL;
    for (size_t at = start; node && at < text.length;) {
        if (node->byte != text.bytes[at]) {
            node = node->sibling;
            continue;
        }
        at++;
        if (node->token && (!node->token->control || text_is_trusted(text_slice(text, start, at))))
            longest = node->token;
        node = node->child;
    }
    return longest;
}

const AddedToken *added_find(const AddedFinder *finder, Text text, size_t *offset) {
    for (size_t at = 0; finder->count && at < text.length; at++) {
        const TrieNode *root = finder->roots[(uint8_t)text.bytes[at]];
        const AddedToken *token = root ? longest_at(root, text, at) : NULL;
        if (token) {
            *offset = at;
            return token;
        }
    }
    return NULL;
}
