# SGLang Model Gateway, at the version that the tests run.
ARG PYTHON_IMAGE=python:3.13-slim
FROM ${PYTHON_IMAGE}
RUN pip install --no-cache-dir sglang-router==0.3.2
USER 10001:10001
