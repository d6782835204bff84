# Build the CPU or the GPU image from the repository root:
#   docker build -f server/Dockerfile -t nodekin .
#   docker build -f server/Dockerfile -t nodekin:gpu --build-arg DEVICE=gpu .
# The CUDA libraries are installed as wheels, so both images use the same base image.
# Neither includes torch or Ray: they can serve, build and export, but not train.
FROM python:3.14-slim-trixie AS build
ARG DEVICE=cpu
WORKDIR /source
COPY pyproject.toml ./
COPY server/requirements.py server/
RUN python -m venv /opt/nodekin \
    && python server/requirements.py "$DEVICE" > /tmp/requirements.txt \
    && /opt/nodekin/bin/pip install --no-cache-dir --requirement /tmp/requirements.txt
COPY . .
RUN /opt/nodekin/bin/pip install --no-cache-dir --no-deps .

FROM python:3.14-slim-trixie
RUN useradd --uid 10001 --user-group --no-create-home nodekin \
    && install --directory --owner nodekin --group nodekin /data
COPY --from=build /opt/nodekin /opt/nodekin
# With NODEKIN_HOST=0.0.0.0, the server starts only if API keys are configured or --no-keys is set.
ENV PATH="/opt/nodekin/bin:$PATH" \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    NODEKIN_FOLDER=/data/store \
    NODEKIN_HOST=0.0.0.0 \
    NODEKIN_METRICS_PORT=9090
USER 10001:10001
WORKDIR /data
# 8080 is for the HTTP API, which NODEKIN_HTTP_PORT=8080 enables.
EXPOSE 50051 8080 9090
ENTRYPOINT ["nodekin"]
CMD ["serve"]
