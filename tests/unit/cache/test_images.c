#include "image/ids.h"
#include "services/cache/disk/entry.h"
#include "tests/unit/unit.h"

/* The keys of 8 ids, of which the last two begin an image. Only the hash's end tells them apart. */
static void key_prompt(ImageIds *known, int image, int32_t ids[8]) {
    PromptImage item = {.start = 6, .end = 100};
    memcpy(item.hash.bytes + sizeof item.hash - sizeof image, &image, sizeof image);
    for (int i = 0; i < 8; i++)
        ids[i] = 5;
    image_ids_apply(known, (PromptImages){.items = &item, .count = 1}, ids, 8);
}

static uint64_t name_on_disk(ImageIds *known, int image) {
    int32_t ids[8];
    key_prompt(known, image, ids);
    return digest_of_ids((Digest){0}, ids, 7, known).halves[0];
}

TEST(images_differ_from_their_first_token_on_and_keep_their_names_on_disk) {
    ImageIds *known = image_ids_new(), *restarted = image_ids_new();
    int32_t first[8], second[8], again[8];
    key_prompt(known, 1, first);
    key_prompt(known, 2, second);
    key_prompt(known, 1, again);
    ck_assert(first[5] == 5 && first[6] < 0 && first[6] != second[6]);
    ck_assert_mem_eq(first, again, sizeof first);

    ck_assert_uint_ne(name_on_disk(known, 1), name_on_disk(restarted, 2)); /* one id, two images */
    ck_assert_uint_eq(name_on_disk(known, 1), name_on_disk(restarted, 1));
    image_ids_free(known);
    image_ids_free(restarted);
}

TEST(the_id_of_a_forgotten_image_is_never_given_again) {
    ImageIds *known = image_ids_new();
    int32_t kept[8], forgotten[8], ids[8];
    key_prompt(known, -1, kept);
    key_prompt(known, -2, forgotten);
    key_prompt(known, -1, kept);
    for (int i = 0; i < KNOWN_IMAGES - 1; i++)
        key_prompt(known, i, ids);
    ck_assert(ids[6] < forgotten[6] && image_ids_find(known, kept[6], &(ImageHash){0}));
    ck_assert(!image_ids_find(known, forgotten[6], &(ImageHash){0}));
    image_ids_free(known);
}
