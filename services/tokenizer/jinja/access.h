/* Looking inside values: attributes, items, slices and iteration. */
#pragma once

#include "run.h"

/* What `loop` stands for. */
typedef struct Loop {
    Value list;
    size_t index;
} Loop;

void require_defined(Run *run, Value value);

/* `subject.name` and `subject[key]`. What is missing is undefined. */
Value get_attribute(Run *run, Value subject, Text name);
Value get_item(Run *run, Value subject, Value key);

/* `bounds` are start, stop and step. */
Value get_slice(Run *run, Value subject, const Value bounds[3]);

/* The value of a dict's member, in place, or NULL. The key may be of any type. */
Value *find_member(Run *run, Value dict, Value key);

/* A dict of keys and values in turn, made in place. */
Value dict_from_pairs(Run *run, Value *items, size_t pair_count);

/* What a loop over the value visits, as a list that may share the value's items. */
Value to_list(Run *run, Value value);

/* A dict's members as a list of (key, value). */
Value dict_pairs(Run *run, Value dict);
