FROM python:3.14-slim AS base
ENV PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1

FROM base AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM base
# The default index's torch for x86-64 is a CUDA build of several gigabytes.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PATH=/opt/fedstride/bin:$PATH
COPY requirements/runtime.txt /opt/runtime.txt
RUN python -m venv /opt/fedstride \
 && pip install --no-deps --index-url "$TORCH_INDEX" "$(grep '^torch==' /opt/runtime.txt)" \
 && pip install -r /opt/runtime.txt \
 && cd /opt/fedstride/lib/python3*/site-packages/torch \
 && rm -rf include test \
 && find bin -type f ! -name torch_shm_manager -delete

# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp fedstride \
 && install -d -o fedstride -g fedstride -m 700 /state /invitation \
    /invitations/site-1 /invitations/site-2 /invitations/site-3 /invitations/site-4

COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl
COPY deploy/compose/invite_sites.py /opt/
COPY fedstride/tasks/digits.toml /job/job.toml
RUN chmod a+r /opt/invite_sites.py /job/job.toml

USER 10001:10001
WORKDIR /job
ENV FEDSTRIDE_STATE=/state
ENTRYPOINT ["fedstride"]
CMD ["--help"]
