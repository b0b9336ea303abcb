/* What is in the Hugging Face cache: `coppice list` and `coppice remove`. */
#pragma once

/* Deletes a folder and all in it, as far as it can. It follows no link. */
void tree_remove(const char *folder);
