/** The limit per image or video frame. The largest phone photos have 200 million pixels, and 8K video 35 million. */
export const MAX_PIXEL_COUNT = 250_000_000;
export const PIXEL_LIMIT_MESSAGE = `it exceeds the limit of ${MAX_PIXEL_COUNT / 1e6} million pixels`;
