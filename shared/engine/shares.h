/* One memory budget for several models. The first cache to start plans them all from their headers,
 * and writes each one's share to the server's run folder. Every cache keeps to its share for as
 * long as the server runs, so the order of loading does not matter. */
#pragma once

#include "model/model.h"
#include "service/service.h"

typedef struct {
    Quant quant;
    int context;
    double bytes; /* for its pools and its processes; 0 if its files can't be read */
} MemoryShare;

typedef struct {
    uint64_t request; /* a digest of the options that they follow from */
    double machine;   /* what was free with no model loaded */
    /* A bit for each model of which only one is in memory at a time. That takes --idle-unload. */
    uint32_t swapped;
    MemoryShare of[MAX_MODELS];
} Shares;

/* Divides `free_bytes`, or --memory. Every model first gets the least that serves it. What is left
 * goes evenly to more exact weights and longer contexts, and then to more cached prefixes. Fails,
 * with each model's needs, if they don't fit. */
bool shares_divide(Backend *backend, const Options *server, size_t free_bytes, Shares *shares,
                   Error *error);

/* For a cache: the server's shares, which it divides if it is the first. It opens the device
 * meanwhile, so that no other cache has taken memory when the first measures what is free. */
Backend *shares_open_device(const Service *cache, Shares *shares, Error *error);

/* The model's options, held to its share. */
Options shares_apply(const Shares *shares, const Options *options);

/* What the other models may hold while this one is in memory. */
double shares_of_others(const Shares *shares, int model);
