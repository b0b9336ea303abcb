/* Numbered pages or slots, counted by reference. The last one freed is the next one taken, so
 * memory that was never needed is never touched. */
#pragma once

typedef struct {
    int total, free_count;
    int *references;
    int *free_items;
    /* Transfers that are reading or writing each. An item may be freed and taken meanwhile, but its
     * new holder may not write to it. */
    int *pins;
} Stock;

Stock stock_new(int total);
void stock_free(Stock *stock);

int stock_take(Stock *stock); /* with one reference; one must be free */
void stock_hold(Stock *stock, int item);
void stock_drop(Stock *stock, int item);
