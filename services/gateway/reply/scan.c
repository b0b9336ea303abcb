#include "scan.h"

/* These bound how far a match looks ahead, which keeps parsing linear. */
enum { MAX_BLANKS = 64, MAX_NAME = 256 };

bool scan_byte(Scan *scan, char *byte) {
    if (scan->at == scan->text.length) {
        scan->starved |= !scan->ended;
        return false;
    }
    *byte = scan->text.data[scan->at++];
    return true;
}

bool scan_word(Scan *scan, const char *word) {
    size_t start = scan->at;
    for (char byte; *word; word++)
        if (!scan_byte(scan, &byte) || byte != *word)
            return scan_back(scan, start);
    return true;
}

static void skip_blanks(Scan *scan) {
    for (int i = 0; i < MAX_BLANKS && scan->at < scan->text.length; i++)
        if (is_blank(scan->text.data[scan->at]))
            scan->at++;
        else
            break;
}

bool scan_token(Scan *scan, const char *word) {
    size_t start = scan->at;
    skip_blanks(scan);
    return scan_word(scan, word) || scan_back(scan, start);
}

bool scan_end(Scan *scan) {
    size_t start = scan->at;
    char byte;
    skip_blanks(scan);
    return (!scan_byte(scan, &byte) && scan->ended) || scan_back(scan, start);
}

bool scan_name(Scan *scan, const char *opener, char closer, Span *name) {
    size_t start = scan->at;
    if (!scan_token(scan, opener))
        return false;
    *name = scan_since(scan, scan->at);
    for (char byte; name->length <= MAX_NAME && scan_byte(scan, &byte); name->length++) {
        if (byte == closer && name->length)
            return true;
        if (byte == closer || byte == '<' || byte == '\\' || (unsigned char)byte < ' ')
            break;
    }
    return scan_back(scan, start);
}
