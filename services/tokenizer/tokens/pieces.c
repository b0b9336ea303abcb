#include "pieces.h"

#include <math.h>

/* The trie */

static int32_t child_of(const PieceModel *pieces, int32_t node, char byte) {
    int32_t first = pieces->first_child[node];
    const uint8_t *label = memchr(pieces->labels + first, (uint8_t)byte,
                                  (size_t)(pieces->first_child[node + 1] - first));
    return label ? (int32_t)(label - pieces->labels) : -1;
}

static int32_t node_of(const PieceModel *pieces, Text text) {
    int32_t node = 0;
    for (size_t i = 0; i < text.length && node >= 0; i++)
        node = child_of(pieces, node, text.bytes[i]);
    return node;
}

typedef struct {
    const char *bytes;
    uint32_t length;
    int32_t id;
} Piece;

static int compare_pieces(const void *a, const void *b) {
    const Piece *left = a, *right = b;
    int order = memcmp(left->bytes, right->bytes, MIN(left->length, right->length));
    return order                           ? order
           : left->length != right->length ? (int)left->length - (int)right->length
                                           : left->id - right->id;
}

/* Of two equal pieces, the later counts. */
static void build_trie(PieceModel *pieces, Arena *arena, Piece *list, size_t count) {
    qsort(list, count, sizeof *list, compare_pieces);
    size_t nodes = 1;
    for (size_t i = 0; i < count; i++) {
        size_t shared = 0, most = i ? MIN(list[i - 1].length, list[i].length) : 0;
        while (shared < most && list[i - 1].bytes[shared] == list[i].bytes[shared])
            shared++;
        nodes += list[i].length - shared;
    }
    pieces->first_child = arena_take(arena, (nodes + 1) * sizeof(int32_t));
    pieces->ids = arena_take(arena, nodes * sizeof(int32_t));
    pieces->labels = arena_zeroed(arena, nodes, 1);

    /* A node stands for the pieces from `start` to `end`, which share `depth` bytes. */
    AUTO_FREE struct Span { uint32_t start, end, depth; } *spans = xcalloc(nodes, sizeof *spans);
    spans[0].end = (uint32_t)count;
    for (size_t node = 0, made = 1; node < nodes; node++) {
        uint32_t at = spans[node].start, end = spans[node].end, depth = spans[node].depth;
        pieces->first_child[node] = (int32_t)made;
        pieces->ids[node] = -1;
        while (at < end && list[at].length == depth)
            pieces->ids[node] = list[at++].id;
        while (at < end) {
            uint32_t start = at;
            while (at < end && list[at].bytes[depth] == list[start].bytes[depth])
                at++;
            pieces->labels[made] = (uint8_t)list[start].bytes[depth];
            spans[made++] = (struct Span){start, at, depth + 1};
        }
    }
    pieces->first_child[nodes] = (int32_t)nodes;
}

/* WordPiece takes the longest piece each time. A word that it can't finish is unknown as a whole.
 */
void wordpiece_encode(const PieceModel *pieces, Text word, IdList *out) {
    size_t before = out->count, start = 0;
    bool fits =
        word.length <= pieces->longest_word || text_count_characters(word) <= pieces->longest_word;
    while (fits && start < word.length) {
        int32_t node = start ? pieces->continuation : 0, longest = -1;
        for (size_t at = start; node >= 0 && at < word.length;) {
            node = child_of(pieces, node, word.bytes[at++]);
            if (node >= 0 && pieces->ids[node] >= 0) {
                longest = pieces->ids[node];
                start = at;
            }
        }
        fits = longest >= 0;
        ids_push(out, longest);
    }
    if (!fits) {
        out->count = before;
        ids_push(out, pieces->unknown);
    }
}

/* Unigram takes the pieces with the best sum of scores, by Viterbi's algorithm. */

enum { NO_PATH = -1, UNKNOWN_CHARACTER = -2, UNKNOWN_PENALTY = 10 };

typedef struct {
    int32_t *last;                    /* by offset: the last piece of the best path to it */
    double scores[LONGEST_PIECE + 1]; /* of those paths, as a ring */
} Lattice;

static void offer(Lattice *lattice, size_t end, int32_t id, double score) {
    double *best = &lattice->scores[end % COUNT_OF(lattice->scores)];
    if (lattice->last[end] == NO_PATH || score > *best) {
        lattice->last[end] = id;
        *best = score;
    }
}

static void fill_lattice(const PieceModel *pieces, Text word, Lattice *lattice) {
    for (size_t start = 0, next = 0; start < word.length; start = next) {
        double so_far = lattice->scores[start % COUNT_OF(lattice->scores)];
        bool is_known = false;
        text_next(word, &next);
        int32_t node = 0;
        for (size_t end = start;
             end < word.length && (node = child_of(pieces, node, word.bytes[end++])) >= 0;) {
            int32_t id = pieces->ids[node];
            if (id >= 0) {
                offer(lattice, end, id, so_far + pieces->scores[id]);
                is_known |= end == next;
            }
        }
        if (!is_known)
            offer(lattice, next, UNKNOWN_CHARACTER, so_far + pieces->unknown_score);
    }
}

/* A run of unknown characters is one token. */
void unigram_encode(const PieceModel *pieces, Text word, IdList *out) {
    size_t bytes = ((size_t)word.length + 1) * sizeof(int32_t), first = out->count;
    AUTO_FREE int32_t *last = memset(xmalloc(bytes), 0xFF, bytes);
    Lattice lattice = {.last = last};
    fill_lattice(pieces, word, &lattice);
    for (size_t end = word.length; end;) {
        int32_t id = last[end] < 0 ? pieces->unknown : last[end];
        if (id != pieces->unknown || out->count == first || out->ids[out->count - 1] != id)
            ids_push(out, id);
        if (last[end] < 0)
            text_previous(word, &end);
        else
            end -= pieces->lengths[id];
    }
    for (size_t low = first, high = out->count; low + 1 < high; low++) {
        int32_t id = out->ids[--high];
        out->ids[high] = out->ids[low];
        out->ids[low] = id;
    }
}

/* Loading */

static bool load_wordpiece(PieceModel *pieces, json_object *model, Error *error) {
    if (!json_check_types(model, json_type_string, KEYS("unk_token", "continuing_subword_prefix"),
                          error) ||
        !json_check_types(model, json_type_int, KEYS("max_input_chars_per_word"), error))
        return false;
    int32_t node = node_of(pieces, text_of(json_text(model, "unk_token", "[UNK]")));
    pieces->unknown = node < 0 ? -1 : pieces->ids[node];
    pieces->continuation =
        node_of(pieces, text_of(json_text(model, "continuing_subword_prefix", "##")));
    double longest = json_number(model, "max_input_chars_per_word", 100);
    pieces->longest_word = (size_t)fmin(fmax(longest, 0), MAX_TEXT_BYTES);
    return pieces->unknown >= 0 || error_set(error, "model.unk_token is not in model.vocab");
}

static bool load_unigram(PieceModel *pieces, Arena *arena, json_object *model, Error *error) {
    json_object *vocab = json_member(model, "vocab");
    size_t count = json_count(vocab);
    double unknown = json_number(model, "unk_id", -1), least = INFINITY;
    if (!json_typed(model, "unk_id", json_type_int) || unknown < 0 || unknown >= (double)count)
        return error_set(error, "model.unk_id is not in model.vocab");
    pieces->unknown = (int32_t)unknown;
    pieces->scores = arena_take(arena, count * sizeof *pieces->scores);
    pieces->lengths = arena_take(arena, count * sizeof *pieces->lengths);
    for (size_t id = 0; id < count; id++) {
        json_object *entry = json_item(vocab, id), *score = json_item(entry, 1);
        pieces->lengths[id] = (uint16_t)text_of_json(json_item(entry, 0)).length;
        pieces->scores[id] = json_object_get_double(score);
        if (!json_object_is_type(json_item(entry, 0), json_type_string) || !json_is_number(score) ||
            !isfinite(pieces->scores[id]))
            return error_set(error, "item %zu of model.vocab is not a token and its score", id);
        least = fmin(least, pieces->scores[id]);
    }
    pieces->unknown_score = least - UNKNOWN_PENALTY;
    return true;
}

bool pieces_load(PieceModel *pieces, Arena *arena, const Vocab *vocabulary, json_object *model,
                 Error *error) {
    size_t count = 0;
    AUTO_FREE Text *spellings = vocabulary_spellings(vocabulary, json_member(model, "vocab"));
    AUTO_FREE Piece *list = xcalloc((size_t)vocabulary->count, sizeof *list);
    for (int32_t id = 0; id < vocabulary->count; id++) {
        if (spellings[id].length > LONGEST_PIECE)
            return error_set(error, "token %d is longer than %d bytes", id, LONGEST_PIECE);
        if (spellings[id].length)
            list[count++] = (Piece){spellings[id].bytes, spellings[id].length, id};
    }
    build_trie(pieces, arena, list, count);
    return vocabulary->kind == VOCAB_WORDPIECE ? load_wordpiece(pieces, model, error)
                                               : load_unigram(pieces, arena, model, error);
}
