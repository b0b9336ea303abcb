#include "stock.h"

#include "base/memory.h"

Stock stock_new(int total) {
    Stock stock = {.total = total,
                   .free_count = total,
                   .references = xcalloc(total, sizeof(int)),
                   .free_items = xcalloc(total, sizeof(int)),
                   .pins = xcalloc(total, sizeof(int))};
    for (int i = 0; i < total; i++)
        stock.free_items[i] = total - 1 - i;
    return stock;
}

void stock_free(Stock *stock) {
    free(stock->references);
    free(stock->free_items);
    free(stock->pins);
}

int stock_take(Stock *stock) {
    REQUIRE(stock->free_count > 0);
    int item = stock->free_items[--stock->free_count];
    stock->references[item] = 1;
    return item;
}

void stock_hold(Stock *stock, int item) {
    REQUIRE(stock->references[item] > 0);
    stock->references[item]++;
}

void stock_drop(Stock *stock, int item) {
    REQUIRE(stock->references[item] > 0);
    if (--stock->references[item] == 0)
        stock->free_items[stock->free_count++] = item;
}
