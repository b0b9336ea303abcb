#include "frame.h"

static bool push_id(IdList *side, const Vocab *vocabulary, json_object *id, const char *name,
                    Error *error) {
    int64_t value = json_object_is_type(id, json_type_int) ? json_object_get_int64(id) : -1;
    if (value < 0 || value >= vocabulary->count)
        return error_set(error, "the post_processor's '%.200s' is not one known token", name);
    ids_push(side, (int32_t)value);
    return true;
}

/* A piece of a template is a text or special tokens. Before version 2.0 of the file, it lies under
 * the name of its kind, and its ids are kept apart. */
typedef struct {
    const char *name; /* of a text, "A" or "B" */
    bool is_text;
    json_object *ids;
    double type;
} TemplatePiece;

static TemplatePiece read_piece(json_object *step, json_object *item) {
    json_object *special = json_member(item, "SpecialToken"), *text = json_member(item, "Sequence");
    double type = json_number(special ? special : text ? text : item, "type_id", 0);
    if (special) {
        const char *name = json_text(special, "id", "");
        json_object *token = json_member(json_member(step, "special_tokens"), name);
        return (TemplatePiece){name, false, json_member(token, "ids"), type};
    }
    if (json_member(item, "ids"))
        return (TemplatePiece){"ids", false, json_member(item, "ids"), type};
    return (TemplatePiece){json_text(text, "id", json_text(item, "seq", "A")), true, NULL, type};
}

/* *fits says whether the texts are in order, and the types are 0 until the first has ended and then
 * change at most once, to 1, before the second. */
static bool read_template(Frame *frame, const Vocab *vocabulary, json_object *step, int texts,
                          bool *fits, Error *error) {
    json_object *items = json_member(step, texts == 1 ? "single" : "pair");
    int seen = 0;
    frame->second = -1;
    *fits = true;
    for (size_t i = 0; i < json_count(items); i++) {
        TemplatePiece piece = read_piece(step, json_item(items, i));
        IdList *side = !seen ? &frame->before : seen < texts ? &frame->between : &frame->after;
        if (piece.type == 1 && side == &frame->between && frame->second < 0)
            frame->second = (int)side->count;
        *fits &= piece.type == (frame->second >= 0);
        if (piece.is_text)
            *fits &= strcmp(piece.name, seen++ ? "B" : "A") == 0;
        for (size_t at = 0; !piece.is_text && at < MAX(json_count(piece.ids), 1); at++)
            if (!push_id(side, vocabulary, json_item(piece.ids, at), piece.name, error))
                return false;
    }
    *fits &= seen == texts;
    return true;
}

static bool add_template(Frames *frames, const Vocab *vocabulary, json_object *step, Error *error) {
    bool single_fits, pair_fits;
    if (!json_check_types(step, json_type_array, KEYS("single", "pair"), error) ||
        !read_template(&frames->single, vocabulary, step, 1, &single_fits, error) ||
        !read_template(&frames->pair, vocabulary, step, 2, &pair_fits, error))
        return false;
    frames->lacks_pairs = !pair_fits;
    return single_fits ||
           error_set(error, "TemplateProcessing's single must hold the text once, with type 0");
}

/* RoBERTa has two separators between the texts, and no token types. */
static bool add_bert(Frames *frames, const Vocab *vocabulary, json_object *step, bool is_roberta,
                     Error *error) {
    Frame *single = &frames->single, *pair = &frames->pair;
    if (!push_id(&single->before, vocabulary, json_item(json_member(step, "cls"), 1), "cls",
                 error) ||
        !push_id(&single->after, vocabulary, json_item(json_member(step, "sep"), 1), "sep", error))
        return false;
    ids_push(&pair->before, single->before.ids[0]);
    for (int i = 0; i < 1 + is_roberta; i++)
        ids_push(&pair->between, single->after.ids[0]);
    ids_push(&pair->after, single->after.ids[0]);
    pair->second = is_roberta ? -1 : 1;
    return true;
}

bool frames_add(Frames *frames, const Vocab *vocabulary, json_object *step, Error *error) {
    const char *type = json_text(step, "type", "");
    bool is_template = strcmp(type, "TemplateProcessing") == 0;
    bool is_roberta = strcmp(type, "RobertaProcessing") == 0;
    if (strcmp(type, "ByteLevel") == 0)
        return true; /* it only adjusts offsets */
    if (!is_template && !is_roberta && strcmp(type, "BertProcessing") != 0)
        return error_set(error, "the post_processor '%.200s' is not supported", type);
    if (frames->is_given)
        return error_set(error, "the post_processor '%s' is not supported after another", type);
    frames->is_given = true;
    return is_template ? add_template(frames, vocabulary, step, error)
                       : add_bert(frames, vocabulary, step, is_roberta, error);
}

void frame_free(Frame *frame) {
    ids_free(&frame->before);
    ids_free(&frame->between);
    ids_free(&frame->after);
}

void frames_free(Frames *frames) {
    frame_free(&frames->single);
    frame_free(&frames->pair);
}
