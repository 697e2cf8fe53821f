# From the top of the checkout: docker build -f deploy/Dockerfile -t sandboxd:local .
# sandboxd runs only on x86-64, whatever machine builds the image.
FROM --platform=linux/amd64 rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
# The image cannot build a template, so it ships those that the chart imports.
RUN ./dev package /package code-interpreter-v1 && dpkg-deb --extract /package/sandboxd_*.deb /installed

FROM --platform=linux/amd64 debian:bookworm-slim
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists
COPY --from=build /installed/usr /usr
COPY --from=build /package/*.template /usr/share/sandboxd/
ENV SANDBOXD_DATA_DIR=/var/lib/sandboxd/data SANDBOXD_CACHE_DIR=/var/lib/sandboxd/cache
EXPOSE 7070 7071
ENTRYPOINT ["sandboxd"]
