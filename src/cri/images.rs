//! CRI's ImageService.

use tonic::Request;

use super::{Batches, Reply, Service, info, reply, reply_in_batches};
use crate::base::api::image_service_server::ImageService;
use crate::base::api::*;
use crate::base::error::Result;
use crate::container::stats::{filesystem_usage, total_disk_usage};
use crate::host::now;

impl Service {
    fn images(&self, filter: Option<ImageFilter>) -> Result<Vec<Image>> {
        let store = &self.pods.node.images;
        let images = match &*name_in(filter.and_then(|filter| filter.image)) {
            "" => store.list(),
            name => store.find(name)?.into_iter().collect(),
        };
        Ok(images.iter().map(|image| image.to_cri(store.is_pinned(image))).collect())
    }
}

fn name_in(spec: Option<ImageSpec>) -> String {
    spec.unwrap_or_default().image
}

#[tonic::async_trait]
impl ImageService for Service {
    async fn pull_image(&self, request: Request<PullImageRequest>) -> Reply<PullImageResponse> {
        reply(PullImageResponse { image_ref: self.pull(request.into_inner()).await? })
    }

    async fn list_images(&self, request: Request<ListImagesRequest>) -> Reply<ListImagesResponse> {
        reply(ListImagesResponse { images: self.images(request.into_inner().filter)? })
    }

    type StreamImagesStream = Batches<StreamImagesResponse>;

    async fn stream_images(&self, request: Request<StreamImagesRequest>) -> Reply<Self::StreamImagesStream> {
        reply_in_batches(self.images(request.into_inner().filter)?, |images| StreamImagesResponse { images })
    }

    async fn image_status(&self, request: Request<ImageStatusRequest>) -> Reply<ImageStatusResponse> {
        let ImageStatusRequest { image, verbose } = request.into_inner();
        let store = &self.pods.node.images;
        let Some(image) = store.find(&name_in(image))? else {
            return reply(ImageStatusResponse::default());
        };
        reply(ImageStatusResponse {
            image: Some(image.to_cri(store.is_pinned(&image))),
            info: if verbose { info::of_image(&image) } else { Default::default() },
        })
    }

    async fn remove_image(&self, request: Request<RemoveImageRequest>) -> Reply<RemoveImageResponse> {
        self.pods.node.images.remove(&name_in(request.into_inner().image)).await?;
        reply(RemoveImageResponse {})
    }

    async fn image_fs_info(&self, _: Request<ImageFsInfoRequest>) -> Reply<ImageFsInfoResponse> {
        let store = &self.pods.node.images;
        let writable = total_disk_usage(&self.pods.containers("")).await;
        // One mount point for both tells kubelet that they share a filesystem.
        let report = |usage| vec![filesystem_usage(store.dir(), now(), usage)];
        reply(ImageFsInfoResponse { image_filesystems: report(store.usage()), container_filesystems: report(writable) })
    }
}
