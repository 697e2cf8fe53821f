//! The S3-compatible store. Layers are under `layers/HASH`.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use object_store::aws::AmazonS3Builder;
use object_store::buffered::BufWriter;
use object_store::path::Path;
use object_store::{ClientOptions, ObjectStore, ObjectStoreExt, PutMode, RetryConfig};
use parcel::{Label, Parcel};
use tokio::io::AsyncWriteExt;
use tokio::runtime::Handle;

use crate::error::explain;
use crate::{Error, Result};

const LAYERS: &str = "layers";
const LEDGER: &str = "ledger";
/// S3 takes 10,000 parts, so a layer may pack to 156 GiB.
const PART: usize = 16 << 20;
const SILENCE: Duration = Duration::from_secs(120);

/// A prefix in a bucket.
#[derive(Clone)]
pub struct Bucket {
    pub(crate) store: Arc<dyn ObjectStore>,
    prefix: Path,
    pub(crate) runtime: Handle,
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        match error {
            object_store::Error::AlreadyExists { .. } | object_store::Error::Precondition { .. } => {
                Self::Conflict
            }
            other => Self::Unavailable(format!("cannot use the store: {}", explain(&other))),
        }
    }
}

pub(crate) fn if_present<T>(answer: object_store::Result<T>) -> Result<Option<T>> {
    match answer {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        answer => Ok(Some(answer?)),
    }
}

impl Bucket {
    /// `url` is `s3://BUCKET[/PREFIX]`. The region and the credentials come from the usual `AWS_` variables.
    pub fn connect(url: &str, endpoint: Option<&str>) -> Result<Self> {
        let unfit = || Error::Invalid(format!("the store {url:?} must be written s3://BUCKET[/PREFIX]"));
        let (_, rest) =
            url.trim().split_once("://").filter(|(it, _)| it.eq_ignore_ascii_case("s3")).ok_or_else(unfit)?;
        let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let prefix = Path::parse(prefix).ok().filter(|_| !name.is_empty()).ok_or_else(unfit)?;
        crate::cryptography();
        // Our callers try again themselves, and have someone waiting.
        let retry =
            RetryConfig { max_retries: 3, retry_timeout: Duration::from_secs(30), ..RetryConfig::default() };
        let options =
            ClientOptions::new().with_timeout_disabled().with_read_timeout(SILENCE).with_allow_http(true);
        let builder =
            AmazonS3Builder::from_env().with_bucket_name(name).with_retry(retry).with_client_options(options);
        let builder =
            endpoint.into_iter().fold(builder, |it, url| it.with_endpoint(url.trim().trim_end_matches('/')));
        let store =
            builder.build().map_err(|error| Error::Invalid(format!("cannot use the store: {error}")))?;
        Ok(Self::on(Arc::new(store), prefix))
    }

    pub(crate) fn on(store: Arc<dyn ObjectStore>, prefix: Path) -> Self {
        Self { store, prefix, runtime: Handle::current() }
    }

    pub(crate) fn path(&self, folder: &str, name: &str) -> Path {
        self.prefix.clone().join(folder).join(name)
    }

    pub(crate) async fn names(&self, folder: &str) -> Result<Vec<String>> {
        let listed = self.store.list(Some(&self.prefix.clone().join(folder)));
        Ok(listed.map_ok(|it| it.location.filename().unwrap_or_default().to_owned()).try_collect().await?)
    }

    pub(crate) fn layers(&self) -> Result<Vec<String>> {
        self.runtime.block_on(self.names(LAYERS))
    }

    /// Notes which ledger names this prefix's layers, unless one is noted already. Returns whether that is this one.
    pub(crate) fn belongs_to(&self, ledger: &str) -> Result<bool> {
        let path = self.prefix.clone().join(LEDGER);
        self.runtime.block_on(async {
            if let Some(found) = if_present(self.store.get(&path).await)? {
                return Ok(found.bytes().await? == ledger);
            }
            Ok(self
                .store
                .put_opts(&path, ledger.to_owned().into(), PutMode::Create.into())
                .await
                .map(|_| true)?)
        })
    }

    pub(crate) fn has(&self, label: &Label) -> Result<bool> {
        Ok(if_present(self.runtime.block_on(self.store.head(&self.path(LAYERS, &label.hash))))?.is_some())
    }

    /// Returns whether it had to be sent.
    pub(crate) fn send(&self, parcel: &Parcel) -> Result<bool> {
        if self.has(&parcel.label)? {
            return Ok(false);
        }
        let path = self.path(LAYERS, &parcel.label.hash);
        let writer = BufWriter::with_capacity(Arc::clone(&self.store), path, PART).with_max_concurrency(2);
        let mut upload = Upload { writer, runtime: &self.runtime };
        let sent = match parcel.pack(&mut upload) {
            Ok(()) => self.runtime.block_on(upload.writer.shutdown()),
            Err(error) => {
                let _ = self.runtime.block_on(upload.writer.abort());
                Err(error)
            }
        };
        let blame =
            |error| Error::Unavailable(format!("cannot send a layer to the store: {}", explain(&error)));
        sent.map(|()| true).map_err(blame)
    }

    pub(crate) fn receive(&self, label: &Label) -> io::Result<impl BufRead + use<'_>> {
        let found = self.runtime.block_on(self.store.get(&self.path(LAYERS, &label.hash)))?;
        Ok(BufReader::with_capacity(
            256 << 10,
            Download { rest: found.into_stream(), chunk: Bytes::new(), runtime: &self.runtime },
        ))
    }

    pub(crate) async fn remove_layers(&self, hashes: &[String]) -> Result<()> {
        let paths = Vec::from_iter(hashes.iter().map(|hash| Ok(self.path(LAYERS, hash))));
        let removals = self.store.delete_stream(stream::iter(paths).boxed());
        removals.map(if_present).try_for_each(async |_| Ok(())).await
    }
}

struct Upload<'a> {
    writer: BufWriter,
    runtime: &'a Handle,
}

impl Write for Upload<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.runtime.block_on(self.writer.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Download<'a> {
    chunk: Bytes,
    rest: BoxStream<'static, object_store::Result<Bytes>>,
    runtime: &'a Handle,
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            let Some(chunk) = self.runtime.block_on(self.rest.try_next())? else { break };
            self.chunk = chunk;
        }
        (&mut self.chunk).reader().read(buffer)
    }
}
