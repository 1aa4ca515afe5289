"""PSNR, SSIM, LPIPS and the pretrained feature extractors."""
