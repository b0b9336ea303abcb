"""Small GGUF files, written by the `gguf` package."""

from contextlib import contextmanager

import gguf


@contextmanager
def writing(path, architecture="qwen35", **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    yield writer
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
