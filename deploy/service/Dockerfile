# Build it from the top of the checkout: docker build -f deploy/service/Dockerfile .
FROM python:3.13-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap libseccomp2 \
    && rm -rf /var/lib/apt/lists/*
COPY . /src
RUN pip install --no-cache-dir '/src[serve]' pandas matplotlib scikit-learn polars duckdb \
    && rm -rf /src
# The official image has no bytecode for the standard library, and a sandbox cannot write any.
RUN python -m compileall -q -x '/test/|/site-packages/' /usr/local/lib/python3.13
ENTRYPOINT ["safefetch", "serve"]
