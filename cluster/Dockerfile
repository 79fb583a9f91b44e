# The image for cluster/rayjob.yaml. From the repository's root:  docker build -f cluster/Dockerfile -t IMAGE .
FROM rayproject/ray:2.61.0-py314-gpu
COPY --chown=ray pyproject.toml README.md LICENSE /home/ray/src/
COPY --chown=ray fairdyn /home/ray/src/fairdyn
COPY --chown=ray jobs /home/ray/jobs
RUN pip install --no-cache-dir /home/ray/src
