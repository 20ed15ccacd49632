# Untested: this file has never been built. Build it from the root of the repository:
#   docker build -f examples/webapp/Dockerfile -t webapp-operator .
FROM python:3.13-slim AS build
WORKDIR /src
COPY pyproject.toml README.md LICENSE controllerkit_pytest.py ./
COPY controllerkit controllerkit
COPY examples examples
RUN python -m venv /venv && /venv/bin/pip install --no-cache-dir ".[certificates]"

FROM python:3.13-slim
COPY --from=build /venv /venv
ENV PATH=/venv/bin:$PATH
WORKDIR /app
COPY examples/webapp/main.py examples/webapp/main.py
USER 65532:65532
CMD ["controllerkit", "run", "examples/webapp/main.py"]
