/* Readers of one tool call, in each form that models write. */
#pragma once

#include "base/json.h"
#include "pieces.h"
#include "scan.h"

typedef enum { CALL_UNFINISHED, CALL_COMPLETE, CALL_MALFORMED } CallStatus;

/* Zeroed, but for `tools`, before each call. */
typedef struct {
    const json_object *tools;
    bool announced; /* its PIECE_CALL is out */
    Span name;      /* from opens() to the first step() */
    Buffer value;   /* text that can't be judged yet */

    struct {
        const json_object *function; /* NULL for a tool that was not declared */
        Buffer keys;                 /* of the parameters so far, each between newlines */
        enum { XML_BETWEEN, XML_VALUE_START, XML_VALUE } state;
        unsigned types;
        bool one_line;  /* the value began on its tag's line */
        bool streaming; /* the value is known to be a string */
    } xml;

    struct {
        int depth;
        bool in_string, escaped;
    } json;
} Call;

typedef struct {
    /* Whether a call begins here; if so, moves past its opening. */
    bool (*opens)(Call *call, Scan *scan, bool at_line_start);

    /* Reads a byte or a tag. When that starves the scan, nothing else has changed. */
    CallStatus (*step)(Call *call, Scan *scan, Pieces *out);

    /* Moves past one closing mark, of those that may trail a complete call. */
    bool (*skip_closer)(Scan *scan);
} CallForm;

/* <tool_call>\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\n</tool_call> */
extern const CallForm xml_call_form;

/* <tool_call>\n{"name": "NAME", "arguments": {...}}\n</tool_call> */
extern const CallForm json_call_form;
