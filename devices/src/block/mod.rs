//! The block device (virtio 1.2, section 5.2).

mod disk;

use std::io;
use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use event_manager::EventOps;
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX,
    VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
    virtio_blk_config,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

pub use self::disk::{Disk, FileDisk, read_exact_at, write_all_at};
use crate::GuestRam;
use crate::device::{Device, Fault, Identity, Model, Turn, feature};
use crate::virtqueue::{Chain, QUEUE_SIZE, Virtqueue};

const SECTOR: u64 = 512;
const HEADER_LEN: usize = 16;
const DISCARD_LEN: usize = 16;
const SERIAL_LEN: usize = 20;
const STATUS_OK: u8 = 0;

/// The header and the status take a descriptor each.
const MAX_SEGMENTS: u32 = QUEUE_SIZE as u32 - 2;
const MAX_SEGMENT_BYTES: u32 = 128 << 10;
const MAX_REQUEST_BYTES: usize = (MAX_SEGMENTS * MAX_SEGMENT_BYTES) as usize;
const MAX_DISCARD_SECTORS: u32 = 1 << 21;
const DISCARD_ALIGNMENT_SECTORS: u32 = 8;

/// A turn ends once it has moved this much, counting each request as at least `MIN_REQUEST_COST`.
const BYTES_PER_TURN: usize = 2 << 20;
const MIN_REQUEST_COST: usize = 32 << 10;
/// So much of its rate may be used at once.
const BURST: Duration = Duration::from_millis(250);

/// The status byte of a request that failed.
#[derive(Clone, Copy)]
enum Failure {
    Io = 1,
    Unsupported = 2,
}

impl From<io::Error> for Failure {
    fn from(_: io::Error) -> Self {
        Self::Io
    }
}

/// A disk with one request queue.
pub struct Block {
    disk: Box<dyn Disk>,
    sectors: u64,
    read_only: bool,
    serial: [u8; SERIAL_LEN],
    /// A driver that cannot ask for a flush may assume that every write is durable.
    write_through: bool,
    /// Bytes a second, and when all that it has moved will have been earned.
    rate: Option<(NonZeroU64, Instant)>,
}

impl Block {
    /// A device that stores its sectors in `disk`. The guest sees the first 20 bytes of `serial`.
    pub fn new(disk: Box<dyn Disk>, serial: &str) -> Self {
        let serial = std::array::from_fn(|index| serial.as_bytes().get(index).copied().unwrap_or(0));
        let (sectors, read_only) = (disk.size() / SECTOR, disk.is_read_only());
        Self { disk, sectors, read_only, serial, write_through: false, rate: None }
    }

    /// Makes the driver wait beyond this many bytes a second, counting each request as at least 32 KiB.
    #[must_use]
    pub fn limited_to(self, bytes_per_second: Option<NonZeroU64>) -> Self {
        Self { rate: bytes_per_second.map(|rate| (rate, Instant::now())), ..self }
    }

    /// The byte offset of a range of whole sectors within the disk.
    fn locate(&self, sector: u64, len: u64) -> Result<u64, Failure> {
        let fits = sector.checked_add(len / SECTOR).is_some_and(|end| end <= self.sectors);
        if fits && len.is_multiple_of(SECTOR) { Ok(sector * SECTOR) } else { Err(Failure::Io) }
    }

    /// Returns how many bytes it wrote to the guest, of the `room` that precedes the status.
    fn execute(&mut self, kind: u32, sector: u64, chain: &Chain<'_>, room: usize) -> Result<usize, Failure> {
        let payload = chain.readable.len() - HEADER_LEN;
        if payload.max(room) > MAX_REQUEST_BYTES {
            return Err(Failure::Io);
        }
        match kind {
            VIRTIO_BLK_T_IN => {
                let offset = self.locate(sector, room as u64)?;
                self.disk.read_at(offset, &chain.writable.range(0, room).collect::<Vec<_>>())?;
                return Ok(room);
            }
            VIRTIO_BLK_T_GET_ID => return Ok(chain.writable.write(0, &self.serial[..room.min(SERIAL_LEN)])),
            VIRTIO_BLK_T_OUT if self.read_only => return Err(Failure::Io),
            VIRTIO_BLK_T_OUT => {
                let offset = self.locate(sector, payload as u64)?;
                self.disk.write_at(offset, &chain.readable.range(HEADER_LEN, payload).collect::<Vec<_>>())?;
                if self.write_through {
                    self.disk.flush()?;
                }
            }
            VIRTIO_BLK_T_FLUSH => self.disk.flush()?,
            VIRTIO_BLK_T_DISCARD if payload == DISCARD_LEN && !self.read_only => self.discard(chain)?,
            _ => return Err(Failure::Unsupported),
        }
        Ok(0)
    }

    fn discard(&mut self, chain: &Chain<'_>) -> Result<(), Failure> {
        let sector = chain.readable.array(HEADER_LEN).map(u64::from_le_bytes).ok_or(Failure::Io)?;
        let word =
            |offset| chain.readable.array(HEADER_LEN + offset).map(u32::from_le_bytes).ok_or(Failure::Io);
        match (word(8)?, word(12)?) {
            (0, 0) => Ok(()),
            (sectors @ ..=MAX_DISCARD_SECTORS, 0) => {
                let len = u64::from(sectors) * SECTOR;
                Ok(self.disk.discard(self.locate(sector, len)?, len)?)
            }
            (_, 0) => Err(Failure::Io),
            (_, _flags) => Err(Failure::Unsupported),
        }
    }
}

impl From<Block> for Device {
    fn from(block: Block) -> Self {
        Self(Box::new(block))
    }
}

impl Model for Block {
    fn identity(&self) -> Identity {
        let mut config = vec![0; size_of::<virtio_blk_config>()];
        macro_rules! set {
            ($field:ident = $value:expr) => {
                let bytes = $value.to_le_bytes();
                config[std::mem::offset_of!(virtio_blk_config, $field)..][..bytes.len()]
                    .copy_from_slice(&bytes);
            };
        }
        set!(capacity = self.sectors);
        set!(size_max = MAX_SEGMENT_BYTES);
        set!(seg_max = MAX_SEGMENTS);
        set!(max_discard_sectors = MAX_DISCARD_SECTORS);
        set!(max_discard_seg = 1_u32);
        set!(discard_sector_alignment = DISCARD_ALIGNMENT_SECTORS);
        let features = feature(VIRTIO_BLK_F_SIZE_MAX)
            | feature(VIRTIO_BLK_F_SEG_MAX)
            | feature(VIRTIO_BLK_F_FLUSH)
            | feature(if self.read_only { VIRTIO_BLK_F_RO } else { VIRTIO_BLK_F_DISCARD });
        Identity { device_type: VIRTIO_ID_BLOCK, features, queues: 1, config }
    }

    fn start(&mut self, features: u64) -> Result<(), Fault> {
        self.write_through = features & feature(VIRTIO_BLK_F_FLUSH) == 0;
        Ok(())
    }

    fn serve(
        &mut self,
        queues: &mut [Virtqueue],
        ram: &GuestRam,
        _: &mut EventOps<'_>,
    ) -> Result<Turn, Fault> {
        let requests = &mut queues[0];
        let mut spent = 0;
        while spent < BYTES_PER_TURN {
            if let Some((_, even_at)) = self.rate.filter(|(_, even_at)| *even_at > Instant::now() + BURST) {
                return Ok(Turn::Later(even_at - BURST));
            }
            let Some(chain) = requests.pop(ram)? else { return Ok(Turn::Idle) };
            let (Some(kind), Some(sector), Some(room)) = (
                chain.readable.array(0).map(u32::from_le_bytes),
                chain.readable.array(8).map(u64::from_le_bytes),
                chain.writable.len().checked_sub(1),
            ) else {
                return Err(Fault::Driver("a block request lacks its header or its status"));
            };
            let cost = (chain.readable.len() + room).clamp(MIN_REQUEST_COST, MAX_REQUEST_BYTES);
            if let Some((rate, even_at)) = &mut self.rate {
                *even_at =
                    Instant::now().max(*even_at) + Duration::from_nanos(cost as u64 * 1_000_000_000 / *rate);
            }
            spent += match kind {
                VIRTIO_BLK_T_IN if chain.readable.len() > HEADER_LEN => {
                    return Err(Fault::Driver("a block read names a read-only buffer"));
                }
                VIRTIO_BLK_T_OUT if room > 0 => {
                    return Err(Fault::Driver("a block write names a writable buffer"));
                }
                // These wait for the host's storage, however little they carry.
                VIRTIO_BLK_T_FLUSH | VIRTIO_BLK_T_DISCARD => BYTES_PER_TURN,
                VIRTIO_BLK_T_OUT if self.write_through => BYTES_PER_TURN,
                _ => cost,
            };
            let (status, written) = match self.execute(kind, sector, &chain, room) {
                Ok(written) => (STATUS_OK, written),
                Err(failure) => (failure as u8, 0),
            };
            chain.writable.write(room, &[status]);
            // The length is of what was written from the start, so a gap leaves the status out.
            requests.complete(ram, chain.head, written + usize::from(written == room))?;
        }
        Ok(Turn::Unfinished)
    }
}
