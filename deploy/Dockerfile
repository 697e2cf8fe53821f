# From the top of the checkout: docker build -f deploy/Dockerfile -t sandboxd:local .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN ./dev package /package && dpkg-deb --extract /package/sandboxd_*.deb /installed

FROM debian:bookworm-slim
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists
COPY --from=build /installed/usr /usr
COPY --from=build /package/base.template /usr/share/sandboxd/
ENV SANDBOXD_DATA_DIR=/var/lib/sandboxd/data SANDBOXD_CACHE_DIR=/var/lib/sandboxd/cache
EXPOSE 7070 7071
ENTRYPOINT ["sandboxd"]
