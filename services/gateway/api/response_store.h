/* The stored responses of the Responses API: in memory, bounded, and each for the API key that made
 * it. The least recently used make room. Any thread may call these.
 *
 * A response holds its own items, and shares those before them with the response that it continues.
 * So a conversation takes room once, and outlasts the removal of its earlier responses. */
#pragma once

#include "../reply/text.h"

enum { STORE_BYTES = 128 << 20, MAX_HISTORY_BYTES = STORE_BYTES / 2 };

typedef struct ResponseStore ResponseStore;
typedef struct StoredResponse StoredResponse;

/* The store as one client sees it. */
typedef struct {
    ResponseStore *store; /* NULL if there is none, and so nothing is found */
    uint8_t owner[32];
} StoreView;

ResponseStore *response_store_new(size_t most_bytes);
void response_store_free(ResponseStore *store); /* once all that was held has been released */

StoreView response_store_view(ResponseStore *store, Span api_key);

/* Making one. It continues `previous`, which may be NULL, and takes over the hold on that. Items
 * are JSON, each with a comma after it. */
StoredResponse *response_store_begin(StoreView view, StoredResponse *previous, Span input_items);
void response_store_add_output(StoredResponse *response, const char *item_id, Span item);
void response_store_publish(StoredResponse *response, const char *id, Span body);

/* NULL if there is none. What this or response_store_begin() gives is held until it is released. */
StoredResponse *response_store_hold(StoreView view, Span id);
void response_store_release(StoredResponse *response); /* NULL is fine */

/* The items of the whole conversation, up to the end of this response. NULL has none. */
size_t response_store_history_bytes(const StoredResponse *response);
void response_store_write_history(const StoredResponse *response, Buffer *out);

/* Each is false if there is no such id. */
bool response_store_write_body(StoreView view, Span id, Buffer *out);
bool response_store_write_item(StoreView view, Span item_id, Buffer *out);
bool response_store_delete(StoreView view, Span id);

/* Why an id may not be found. */
#define NOT_STORED                                                                                 \
    "it was never stored, was made with another API key, or is gone since it was deleted, the "    \
    "store filled up or the server restarted"
