#include "pieces.h"

#include "base/memory.h"

Buffer *pieces_open(Pieces *pieces, PieceKind kind) {
    bool continues =
        pieces->count && kind != PIECE_CALL && pieces->items[pieces->count - 1].kind == kind;
    if (!continues) {
        if (pieces->count == pieces->capacity) {
            pieces->capacity = MAX(4, 2 * pieces->capacity);
            pieces->items = xrealloc(pieces->items, pieces->capacity * sizeof *pieces->items);
        }
        pieces->items[pieces->count++] = (Piece){.kind = kind};
    }
    return &pieces->items[pieces->count - 1].text;
}

void pieces_add(Pieces *pieces, PieceKind kind, Span text) {
    if (text.length || kind == PIECE_RETRACT)
        buffer_add(pieces_open(pieces, kind), text.data, text.length);
}

void pieces_drop_last_call(Pieces *pieces) {
    Piece *last;
    do {
        REQUIRE(pieces->count);
        last = &pieces->items[--pieces->count];
        buffer_free(&last->text);
    } while (last->kind != PIECE_CALL);
}

void pieces_free(Pieces *pieces) {
    for (size_t i = 0; i < pieces->count; i++)
        buffer_free(&pieces->items[i].text);
    free(pieces->items);
    *pieces = (Pieces){0};
}
