#include "engine/vision.h"

#include "base/memory.h"
#include "base/profile.h"
#include "model/tower.h"
#include "model/traffic.h"

/* Embeddings lie in a ring, where each image overwrites the oldest. It has room for all the images
 * that a chunk can touch. */
enum { MAX_KEPT = 2 * MAX_IMAGES };

typedef struct {
    ImageHash hash;
    int64_t first; /* the rows that had been given out before it */
} Kept;

struct Vision {
    const Model *model;
    const ImageProcessor *processor;
    Tower *tower;
    float *embeddings; /* [the ring's rows, then a chunk's][hidden] */
    int ring_rows;
    int64_t rows_given;
    Kept kept[MAX_KEPT];
    int64_t images_done;

    bool is_open; /* the tower is at work on these: */
    Kept open;
    Tiles tiles;

    int32_t *sources, *host_sources;
    uint8_t *rope_axes; /* NULL, unless the model has multimodal RoPE */
};

static int most_image_tokens(const ImageProcessor *processor) {
    return MAX(processor->max_tokens, processor_tile_tokens(processor));
}

static int ring_rows_for(const Model *model, int chunk_rows) {
    return 2 * most_image_tokens(&model->plan.tower.config.processor) + chunk_rows;
}

/* An image is decoded beside its scaled copies. */
size_t vision_bytes(const Model *model, int chunk_rows) {
    const ImageProcessor *p = &model->plan.tower.config.processor;
    size_t rows = ring_rows_for(model, chunk_rows) + chunk_rows, side = (size_t)p->patch * p->merge;
    size_t scaled_pixels = 2 * side * side * most_image_tokens(p);
    return tower_bytes(model) + rows * model->plan.config.hidden * sizeof(float) +
           MAX_IMAGE_MEMORY + 3 * scaled_pixels;
}

/* The pairs of a head take the axes in turn, while each has some left. The rest go by time. */
static void send_rope_axes(const Vision *vision) {
    const int *sections = vision->model->plan.tower.config.rope_sections;
    uint8_t axes[MAX_HEAD_DIM / 2];
    for (int pair = 0; pair < (int)sizeof axes; pair++)
        axes[pair] = pair / ROPE_AXES < sections[pair % ROPE_AXES] ? pair % ROPE_AXES : 0;
    vision->model->backend->write(vision->model->backend, vision->rope_axes, axes, sizeof axes);
}

Vision *vision_new(const Model *model, Workspace *workspace, int chunk_rows) {
    const ModelPlan *plan = &model->plan;
    Vision *vision = xcalloc(1, sizeof *vision);
    vision->model = model;
    vision->processor = &plan->tower.config.processor;
    vision->tower = tower_new(model, workspace, chunk_rows * traffic_row_flops(plan));
    vision->ring_rows = ring_rows_for(model, chunk_rows);
    vision->embeddings = workspace_add(workspace, vision->ring_rows + chunk_rows,
                                       plan->config.hidden * sizeof(float));
    vision->sources = workspace_add(workspace, chunk_rows, sizeof(int32_t));
    vision->host_sources = xcalloc(chunk_rows, sizeof(int32_t));
    if (vision->processor->scheme == IMAGES_WHOLE &&
        (vision->rope_axes = workspace_add(workspace, MAX_HEAD_DIM / 2, 1)))
        send_rope_axes(vision);
    return vision;
}

void vision_free(Vision *vision) {
    if (!vision)
        return;
    tower_free(vision->tower);
    tiles_free(&vision->tiles);
    free(vision->host_sources);
    free(vision);
}

/* Encoding */

static bool holds(const Kept *kept, const PromptImage *image) {
    return memcmp(&kept->hash, &image->hash, sizeof image->hash) == 0;
}

static const Kept *find_kept(const Vision *vision, const PromptImage *image) {
    for (int64_t i = vision->images_done; i-- > MAX(vision->images_done - MAX_KEPT, 0);) {
        const Kept *kept = &vision->kept[i % MAX_KEPT];
        if (kept->first + vision->ring_rows < vision->rows_given)
            break;
        if (holds(kept, image))
            return kept;
    }
    return NULL;
}

static bool is_open(const Vision *vision, const PromptImage *image) {
    return vision->is_open && holds(&vision->open, image);
}

const PromptImage *vision_missing(const Vision *vision, const Chunk *chunk) {
    const PromptImage *missing = NULL;
    for (int i = 0; i < chunk->images.count; i++) {
        const PromptImage *image = &chunk->images.items[i];
        if (chunk_has_image(chunk, image) && is_open(vision, image))
            return image;
        if (chunk_has_image(chunk, image) && !missing && !find_kept(vision, image))
            missing = image;
    }
    return missing;
}

static bool read_tiles(const Vision *vision, PromptImages images, const PromptImage *image,
                       Tiles *tiles, Error *error) {
    AUTO(image_free) Image pixels = {0};
    const uint8_t *file = prompt_image_file(images, (int)(image - images.items));
    if (!image_decode(file, image->file_bytes, &pixels, error))
        return false;
    if (pixels.width != image->width || pixels.height != image->height)
        return error_set(error, "its pixels are not of the size in its header");
    *tiles = tiles_new(vision->processor, &pixels);
    return true;
}

bool vision_open(Vision *vision, PromptImages images, const PromptImage *image, Error *error) {
    if (is_open(vision, image))
        return true;
    tiles_free(&vision->tiles);
    profile_begin("decode image", 0);
    profile_describe("%d x %d", image->width, image->height);
    vision->is_open = read_tiles(vision, images, image, &vision->tiles, error);
    profile_end();
    if (!vision->is_open)
        return false;
    vision->open = (Kept){image->hash, vision->rows_given};
    tower_begin(vision->tower, &vision->tiles, vision->embeddings, vision->ring_rows,
                (int)(vision->rows_given % vision->ring_rows));
    vision->rows_given += layout_tokens(&vision->tiles.layout);
    return true;
}

bool vision_step(Vision *vision) {
    REQUIRE(vision->is_open);
    profile_describe("of %d tokens", layout_tokens(&vision->tiles.layout));
    if (!tower_step(vision->tower))
        return false;
    vision->kept[vision->images_done++ % MAX_KEPT] = vision->open;
    vision->is_open = false;
    tiles_free(&vision->tiles);
    return true;
}

/* Passes */

/* In multimodal RoPE an image's tokens share one time, and count their rows and columns from it. */
void vision_place(const Vision *vision, const Chunk *chunk, Row *rows) {
    if (!vision->rope_axes)
        return;
    int shift = 0, at = chunk->start;
    for (int i = 0; i <= chunk->images.count; i++) {
        const PromptImage *image = i < chunk->images.count ? &chunk->images.items[i] : NULL;
        for (; at < (image ? MIN(image->start, chunk->end) : chunk->end); at++)
            for (int axis = 0; axis < ROPE_AXES; axis++)
                rows[at - chunk->start].rope[axis] += shift;
        if (!image)
            break;
        ImageLayout layout = processor_layout(vision->processor, image->width, image->height);
        for (; at < MIN(image->end, chunk->end); at++) {
            int32_t *rope = rows[at - chunk->start].rope, token = at - image->start;
            rope[0] = image->start + shift;
            rope[1] = rope[0] + token / layout.across;
            rope[2] = rope[0] + token % layout.across;
        }
        shift += processor_rope_shift(vision->processor, &layout);
    }
}

/* Tokens of text may lie between an image's tiles. */
static void find_sources(const Vision *vision, const Chunk *chunk, const PromptImage *image) {
    int64_t row = find_kept(vision, image)->first;
    for (int at = image->start; at < MIN(image->end, chunk->end); at++) {
        bool is_image = chunk->ids[at] == chunk->ids[image->start];
        if (is_image && at >= chunk->start)
            vision->host_sources[at - chunk->start] = (int32_t)(row % vision->ring_rows);
        row += is_image;
    }
}

ImageRows vision_rows(Vision *vision, const Chunk *chunk, int rows, int padded_rows) {
    int32_t *sources = vision->host_sources;
    for (int row = 0; row < rows; row++)
        sources[row] = vision->ring_rows + row;
    for (int i = 0; i < chunk->images.count; i++)
        if (chunk_has_image(chunk, &chunk->images.items[i]))
            find_sources(vision, chunk, &chunk->images.items[i]);
    for (int row = rows; row < padded_rows; row++)
        sources[row] = sources[rows - 1];
    Backend *backend = vision->model->backend;
    backend->write(backend, vision->sources, sources, padded_rows * sizeof *sources);
    size_t ring_floats = (size_t)vision->ring_rows * vision->model->plan.config.hidden;
    return (ImageRows){vision->embeddings, vision->embeddings + ring_floats, vision->sources,
                       vision->rope_axes};
}
