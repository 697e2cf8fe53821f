//! The S3-compatible object store. Each layer is the object `layers/HASH`.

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
use parcel::{FileDigest, HashedFile};
use tokio::io::AsyncWriteExt;
use tokio::runtime::Handle;

use crate::error::explain;
use crate::{Error, Result};

const LAYERS_FOLDER: &str = "layers";
/// The object that holds the id of the ledger to which the layers belong.
const LEDGER_ID_OBJECT: &str = "ledger";
/// S3 allows 10,000 parts in an upload, so a packed layer may have 156 GiB.
const PART_BYTES: usize = 16 << 20;
const DOWNLOAD_BUFFER_BYTES: usize = 256 << 10;
const READ_TIMEOUT: Duration = Duration::from_secs(120);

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

/// Turns "not found" into `None`.
pub(crate) fn if_present<T>(answer: object_store::Result<T>) -> Result<Option<T>> {
    match answer {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        answer => Ok(Some(answer?)),
    }
}

impl Bucket {
    /// `url` is `s3://BUCKET[/PREFIX]`. The region and the credentials come from the usual `AWS_` variables.
    pub fn connect(url: &str, endpoint: Option<&str>) -> Result<Self> {
        let malformed = || Error::Invalid(format!("the store {url:?} must be written s3://BUCKET[/PREFIX]"));
        let (scheme, location) = url.trim().split_once("://").ok_or_else(malformed)?;
        let (name, prefix) = location.split_once('/').unwrap_or((location, ""));
        if !scheme.eq_ignore_ascii_case("s3") || name.is_empty() {
            return Err(malformed());
        }
        let prefix = Path::parse(prefix).map_err(|_| malformed())?;

        crate::install_crypto_provider();
        // Few retries: our callers retry too, and a client is waiting for them.
        let retry =
            RetryConfig { max_retries: 3, retry_timeout: Duration::from_secs(30), ..RetryConfig::default() };
        let options = ClientOptions::new()
            .with_timeout_disabled()
            .with_read_timeout(READ_TIMEOUT)
            .with_allow_http(true);
        let mut builder =
            AmazonS3Builder::from_env().with_bucket_name(name).with_retry(retry).with_client_options(options);
        if let Some(endpoint) = endpoint {
            builder = builder.with_endpoint(endpoint.trim().trim_end_matches('/'));
        }
        let store =
            builder.build().map_err(|error| Error::Invalid(format!("cannot use the store: {error}")))?;
        Ok(Self::new(Arc::new(store), prefix))
    }

    pub(crate) fn new(store: Arc<dyn ObjectStore>, prefix: Path) -> Self {
        Self { store, prefix, runtime: Handle::current() }
    }

    pub(crate) fn path(&self, folder: &str, name: &str) -> Path {
        self.prefix.clone().join(folder).join(name)
    }

    /// The names of the objects in `folder`.
    pub(crate) async fn list(&self, folder: &str) -> Result<Vec<String>> {
        let objects = self.store.list(Some(&self.prefix.clone().join(folder)));
        let names = objects.map_ok(|object| object.location.filename().unwrap_or_default().to_owned());
        Ok(names.try_collect().await?)
    }

    /// The hashes of all layers.
    pub(crate) fn list_layers(&self) -> Result<Vec<String>> {
        self.runtime.block_on(self.list(LAYERS_FOLDER))
    }

    /// Claims the layers for the ledger `ledger_id`. Returns false if another ledger has claimed them already.
    pub(crate) fn claim(&self, ledger_id: &str) -> Result<bool> {
        let path = self.prefix.clone().join(LEDGER_ID_OBJECT);
        self.runtime.block_on(async {
            if let Some(object) = if_present(self.store.get(&path).await)? {
                return Ok(object.bytes().await? == ledger_id);
            }
            self.store.put_opts(&path, ledger_id.to_owned().into(), PutMode::Create.into()).await?;
            Ok(true)
        })
    }

    pub(crate) fn has_layer(&self, digest: &FileDigest) -> Result<bool> {
        let path = self.path(LAYERS_FOLDER, &digest.hash);
        let found = if_present(self.runtime.block_on(self.store.head(&path)))?;
        Ok(found.is_some())
    }

    pub(crate) fn upload_layer(&self, file: &HashedFile) -> Result<()> {
        let failed =
            |error| Error::Unavailable(format!("cannot send a layer to the store: {}", explain(&error)));
        let path = self.path(LAYERS_FOLDER, &file.digest().hash);
        let writer =
            BufWriter::with_capacity(Arc::clone(&self.store), path, PART_BYTES).with_max_concurrency(2);
        let mut upload = Upload { writer, runtime: &self.runtime };
        if let Err(error) = file.pack(&mut upload) {
            let _ = self.runtime.block_on(upload.writer.abort());
            return Err(failed(error));
        }
        self.runtime.block_on(upload.writer.shutdown()).map_err(failed)
    }

    /// Returns a reader of the layer's packed form.
    pub(crate) fn download_layer(&self, digest: &FileDigest) -> io::Result<impl BufRead + use<'_>> {
        let object = self.runtime.block_on(self.store.get(&self.path(LAYERS_FOLDER, &digest.hash)))?;
        let download = Download { chunk: Bytes::new(), rest: object.into_stream(), runtime: &self.runtime };
        Ok(BufReader::with_capacity(DOWNLOAD_BUFFER_BYTES, download))
    }

    pub(crate) async fn remove_layers(&self, hashes: &[String]) -> Result<()> {
        let paths: Vec<_> = hashes.iter().map(|hash| Ok(self.path(LAYERS_FOLDER, hash))).collect();
        let mut removals = self.store.delete_stream(stream::iter(paths).boxed());
        while let Some(removal) = removals.next().await {
            if_present(removal)?;
        }
        Ok(())
    }
}

/// A blocking writer of one object.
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

/// A blocking reader of one object.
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
