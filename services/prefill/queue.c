#include "queue.h"

#include "service/bus.h"
#include "service/rank.h"

static void insert(PrefillQueue *queue, QueuedPrompt *queued) {
    QueuedPrompt *before = NULL, *other;
    LIST_FOREACH(other, &queue->prompts, link)
        before = other->job.rank <= queued->job.rank ? other : before;
    if (before)
        LIST_INSERT_AFTER(before, queued, link);
    else
        LIST_INSERT_HEAD(&queue->prompts, queued, link);
}

void queue_add(PrefillQueue *queue, uint64_t request, const PrefillJob *job, const int32_t *ids,
               int count, PromptImages images) {
    QueuedPrompt *queued = xmalloc(sizeof *queued);
    Prompt prompt = {&queued->job.lease,
                     xmemdup(ids, count * sizeof *ids),
                     count,
                     .computed = job->lease.cached,
                     .scored_rows = job->scored_rows,
                     .top_logprobs = job->top_logprobs,
                     .vocab_limit = job->vocab_limit};
    if (images.count) {
        size_t bytes = prompt_image_file(images, images.count) - (const uint8_t *)images.items;
        prompt.images = prompt_images_at(xmemdup(images.items, bytes), images.count);
    }
    *queued = (QueuedPrompt){request, *job, prompt, .waits_since = queue->passes};
    insert(queue, queued);
}

void queue_rerank(PrefillQueue *queue, QueuedPrompt *queued, uint64_t rank) {
    LIST_REMOVE(queued, link);
    queued->job.rank = rank;
    insert(queue, queued);
}

void queue_drop(PrefillQueue *queue, QueuedPrompt *queued) {
    if (queue->at_image == queued)
        queue->at_image = NULL;
    LIST_REMOVE(queued, link);
    free((void *)queued->prompt.ids);
    free((void *)queued->prompt.images.items);
    buffer_free(&queued->prompt.logprobs);
    free(queued);
}

QueuedPrompt *queue_find(const PrefillQueue *queue, uint64_t request) {
    QueuedPrompt *queued = LIST_FIRST(&queue->prompts);
    while (queued && queued->request != request)
        queued = LIST_NEXT(queued, link);
    return queued;
}

void queue_abandon(PrefillQueue *queue, int64_t keep) {
    queue->hold = 0;
    for (QueuedPrompt *queued = LIST_FIRST(&queue->prompts), *next; queued; queued = next) {
        next = LIST_NEXT(queued, link);
        if (gateway_of(queued->request) != keep)
            queue_drop(queue, queued);
    }
}

bool queue_has_work(const PrefillQueue *queue) {
    const QueuedPrompt *first = LIST_FIRST(&queue->prompts);
    return first && (!queue->hold || first->job.rank < queue->hold);
}

static bool is_most_urgent(const PrefillQueue *queue, const QueuedPrompt *queued) {
    return !rank_is_more_urgent(LIST_FIRST(&queue->prompts)->job.rank, queued->job.rank);
}

static int rows_left(const QueuedPrompt *queued) {
    return queued->prompt.count - queued->prompt.computed;
}

static QueuedPrompt *choose_leader(PrefillQueue *queue) {
    QueuedPrompt *best = LIST_FIRST(&queue->prompts), *oldest = best, *queued;
    REQUIRE(best);
    LIST_FOREACH(queued, &queue->prompts, link) {
        if (!is_most_urgent(queue, queued))
            break;
        /* "Much less" is at most half, or less and within one chunk. */
        int left = rows_left(queued);
        if (left < rows_left(best) && left <= MAX(queue->chunk_rows, rows_left(best) / 2))
            best = queued;
        if (queued->waits_since < oldest->waits_since)
            oldest = queued;
    }
    queue->jumped = !queue->jumped && best != oldest;
    return queue->jumped ? best : oldest;
}

static QueuedPrompt *take_turns_at_images(PrefillQueue *queue, QueuedPrompt *leader) {
    if (!prompt_has_image_within(&leader->prompt, queue->chunk_rows))
        return leader;
    const Prompt *last = queue->at_image ? &queue->at_image->prompt : NULL;
    if (!last || !is_most_urgent(queue, queue->at_image) ||
        (last->computed > queue->at_image_from && !prompt_is_inside_image(last))) {
        queue->at_image = leader;
        queue->at_image_from = leader->prompt.computed;
    }
    return queue->at_image;
}

int queue_next_pass(PrefillQueue *queue, QueuedPrompt *pass[MAX_PREFILL_BATCH]) {
    QueuedPrompt *chosen = choose_leader(queue), *queued;
    QueuedPrompt *leader = pass[0] = take_turns_at_images(queue, chosen);
    chosen->waits_since = ++queue->passes;
    int count = 1, room = leader->job.alone ? 0 : queue->chunk_rows - rows_left(leader);
    LIST_FOREACH(queued, &queue->prompts, link) {
        if (!is_most_urgent(queue, queued))
            break;
        if (queued == leader || queued->job.alone || rows_left(queued) > room ||
            count == MAX_PREFILL_BATCH || prompt_has_image_within(&queued->prompt, room))
            continue;
        pass[count++] = queued;
        room -= rows_left(queued);
    }
    return count;
}
