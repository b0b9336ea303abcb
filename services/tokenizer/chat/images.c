/* A chat's images. While messages are fitted to the template, an image is one trusted character in
 * the text, which no client can write. The template then gets parts, and writes its placeholder for
 * each image. That token is replaced last, among the ids, so the encoder's memo holds only text. */
#include <openssl/sha.h>

#include "chat.h"

#define IMAGE_MARK "\uFFFC"

/* Takes the next place in the prompt's order. */
static void take_image(Run *run, ChatImages *images, json_object *item) {
    int64_t number = json_object_is_type(item, json_type_int) ? json_object_get_int64(item) : -1;
    if (number < 0 || number >= images->given.count || images->count == images->given.count)
        run_fail(run, "the content must be a string or null");
    images->items[images->count++] = images->given.items[number];
}

void images_mark(Run *run, Chat *chat) {
    for (size_t at = 0; at < json_count(chat->messages); at++) {
        json_object *message = json_item(chat->messages, at);
        json_object *items = json_typed(message, "content", json_type_array);
        if (!items)
            continue;
        TextBuilder text = builder_new(run);
        for (size_t i = 0; i < json_count(items); i++) {
            if (json_object_is_type(json_item(items, i), json_type_string)) {
                builder_add(&text, text_of_json(json_item(items, i)));
            } else {
                take_image(run, chat->images, json_item(items, i));
                builder_write(&text, IMAGE_MARK);
            }
        }
        arena_keep(run->arena, json_object_get(items)); /* the text may borrow from it */
        json_set(message, "content", text_to_json(run->arena, text.text));
    }
}

/* The text's length if there is none. */
static size_t next_mark(Text text, size_t from) {
    size_t at = text_until(text, IMAGE_MARK, from);
    while (at < text.length && !text_is_trusted(text_slice(text, at, at + strlen(IMAGE_MARK))))
        at = text_until(text, IMAGE_MARK, at + strlen(IMAGE_MARK));
    return at;
}

bool message_has_image(const Chat *chat, size_t at) {
    Text text = message_content(chat, at);
    return next_mark(text, 0) < text.length;
}

static json_object *parts_of(Arena *arena, Text text) {
    json_object *parts = arena_json(arena, "[]");
    for (size_t from = 0, mark; from <= text.length; from = mark + strlen(IMAGE_MARK)) {
        mark = next_mark(text, from);
        if (mark > from || !text.length) {
            json_object *part = arena_json(arena, "{'type': 'text'}");
            json_set(part, "text", text_to_json(arena, text_slice(text, from, mark)));
            json_append(parts, part);
        }
        if (mark < text.length)
            json_append(parts, arena_json(arena, "{'type': 'image'}"));
    }
    return parts;
}

void images_as_parts(Run *run, Chat *chat) {
    if (!chat->images && !chat->template->needs_parts)
        return;
    json_object *list = arena_json(run->arena, "[]");
    for (size_t at = 0; at < json_count(chat->messages); at++) {
        json_object *message = json_item(chat->messages, at);
        if (json_member(message, "content") &&
            (chat->template->needs_parts || message_has_image(chat, at))) {
            message = arena_object(run->arena, message);
            json_set(message, "content", parts_of(run->arena, message_content(chat, at)));
        }
        json_append(list, message);
    }
    chat->messages = list;
}

/* Ids */

static ImageHash hash_with(ImageHash file, const ImageProcessor *processor) {
    uint8_t both[sizeof file + sizeof *processor];
    memcpy(mempcpy(both, &file, sizeof file), processor, sizeof *processor);
    ImageHash hash;
    SHA256(both, sizeof both, hash.bytes);
    return hash;
}

bool images_expand(Chat *chat, const ImageProcessor *processor, Encoded *encoded, Error *error) {
    ChatImages *images = chat->images;
    const char *placeholder = processor_placeholder(processor);
    images->placeholder = vocabulary_find_added(&chat->encoder->vocabulary, text_of(placeholder));
    if (images->placeholder < 0)
        return error_set(error, "the model's tokenizer lacks the image token %s", placeholder);
    for (int i = 0; i < images->count; i++) {
        PromptImage *image = &images->items[i];
        ImageLayout layout = processor_layout(processor, image->width, image->height);
        AUTO(buffer_free) Buffer text = {0};
        AUTO(ids_free) IdList ids = {0};
        processor_expand(processor, &layout, &text);
        if (!encoder_encode(chat->encoder, text_of(text.data), SIZE_MAX, &ids, error))
            return false;
        images->expansions[i] = (IdList){
            .ids = arena_copy(chat->arena, ids.ids, ids.count * sizeof *ids.ids), ids.count};
        image->hash = hash_with(image->hash, processor);
        encoded->image_tokens += layout_tokens(&layout);
        encoded->rope_shift += processor_rope_shift(processor, &layout);
    }
    return true;
}

/* Appends an image's ids, and notes where its placeholders lie. */
static void add_expansion(const ChatImages *images, int at, IdList *out, PromptImage *image) {
    image->start = (int32_t)out->count;
    ids_add(out, images->expansions[at].ids, images->expansions[at].count);
    image->end = (int32_t)out->count;
    while (out->ids[image->start] != images->placeholder)
        image->start++;
    while (out->ids[image->end - 1] != images->placeholder)
        image->end--;
}

bool chat_encode(const Chat *chat, Text text, size_t most, bool is_request, IdList *out,
                 Error *error) {
    ChatImages *images = chat->images;
    if (!images)
        return encoder_encode(chat->encoder, text, most, out, error);
    AUTO(ids_free) IdList ids = {0};
    if (!encoder_encode(chat->encoder, text, most, &ids, error))
        return false;
    int found = 0;
    for (size_t i = 0; i < ids.count; i++) {
        if (ids.ids[i] != images->placeholder || found++ >= images->count)
            ids_push(out, ids.ids[i]);
        else
            add_expansion(images, found - 1, out,
                          is_request ? &images->items[found - 1] : &(PromptImage){0});
    }
    return !is_request || ids.count > most || found == images->count ||
           error_set(error, "the model's chat template writes %d images for this request's %d",
                     found, images->count);
}
